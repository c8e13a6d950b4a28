# Writes OUTPUT, a header with a digest of the SOURCES that does not depend on their line ends.
foreach(source IN LISTS SOURCES)
  file(READ ${source} text)
  string(REPLACE "\r" "" text "${text}")
  string(SHA256 digest "${digest}${text}")
endforeach()
string(SUBSTRING ${digest} 0 15 digest)
file(WRITE ${OUTPUT} "#define XG_BUILD 0x${digest}\n")
