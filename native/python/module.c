// The module xgraph._native: its types, and the names and numbers that Python needs to write
// programs.
#define IMPORTS_NUMPY
#include "binding.h"

#include "../cpu/executor.h"
#include "../library/records.h"
#include "../runtime/state.h"
#include "../runtime/threads.h"

#define NAME(name) #name,

static PyObject *describe_dots(const Dot *const *dots) {
  static const char *const forms[] = {FORMS(NAME)};
  PyObject *list = PyList_New(0);
  for (int id = 0; list && id < DOT_COUNT; id++) {
    const Dot *dot = dots[id];
    if (!dot) continue;
    PyObject *item =
        Py_BuildValue("issiiiiN", id, dot->dtype, forms[dot->form], dot->lanes, dot->vectors,
                      dot->rows[dot->vectors - 1], dot->taps, PyBool_FromLong(dot->signed_input));
    if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

static PyObject *list_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  static const char *const names[] = {ISAS(NAME)};
  PyObject *list = PyList_New(0);
  for (int id = 0; list && id < ISA_COUNT; id++) {
    const Isa *isa = xg_isa(id);
    if (!isa) continue;
    PyObject *item = Py_BuildValue("isisNN", id, names[id], isa->set->lanes, isa->set->ops,
                                   describe_dots(isa->dots), PyBool_FromLong(isa->has_idle_adders));
    if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

static PyObject *peak_rate(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int isa, dot;
  if (!PyArg_ParseTuple(arguments, "ii", &isa, &dot)) return NULL;
  if (!xg_isa(isa) || !xg_within(dot, DOT_COUNT) || !xg_isa(isa)->dots[dot])
    return PyErr_SetString(PyExc_ValueError, "no such dot"), NULL;
  double rate;
  Py_BEGIN_ALLOW_THREADS
  double began = xg_seconds(), multiply_adds = xg_isa(isa)->dots[dot]->spin();
  rate = 2 * multiply_adds / (xg_seconds() - began);
  Py_END_ALLOW_THREADS
  return PyFloat_FromDouble(rate);
}

static PyObject *processor_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  return PyLong_FromLong(xg_processor_count());
}

static PyMethodDef functions[] = {{"isas", list_isas, METH_NOARGS, NULL},
                                  {"peak_rate", peak_rate, METH_VARARGS, NULL},
                                  {"processor_count", processor_count, METH_NOARGS, NULL},
                                  {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "xgraph._native", .m_size = -1,
                                 .m_methods = functions};

#define SHAPE_WORD(width, stride) #width "," #stride " "
#define ADD_WORDS(LIST) PyModule_AddStringConstant(module, #LIST, LIST(WORD))
#define ADD_NUMBER(name) PyModule_AddIntConstant(module, #name, name)

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
  *type = (PyTypeObject *)PyType_FromSpec(spec);
  return !*type || PyModule_AddType(module, *type);
}

#define DTYPE_WORD(name, size) #name " "

static int add_object(PyObject *module, const char *name, PyObject *object) {
  const int status = PyModule_AddObjectRef(module, name, object);
  Py_XDECREF(object);
  return status;
}

// What native/library/records.h defines, beside its records.
static int add_file_format(PyObject *module) {
  return add_object(module, "BUILD", PyLong_FromLongLong(xg_build())) ||
         add_object(module, "FILE_MAGIC", PyBytes_FromString(FILE_MAGIC)) ||
         PyModule_AddStringConstant(module, "DTYPES", DTYPES(DTYPE_WORD)) ||
         ADD_WORDS(CONSTANT_KINDS) || ADD_NUMBER(CHECKED_PIECE) || ADD_NUMBER(CONSTANT_ALIGNMENT) ||
         ADD_NUMBER(NO_NAME);
}

PyMODINIT_FUNC PyInit__native(void) {
  if (PyArray_ImportNumPyAPI() < 0) return NULL;
  static PyTypeObject *caller_type, *resident_type;
  PyObject *module = PyModule_Create(&definition);
  if (!module || add_type(module, &program_spec, &program_type) ||
      add_type(module, &workspace_spec, &workspace_type) ||
      add_type(module, &bound_spec, &bound_type) || add_type(module, &caller_spec, &caller_type) ||
      add_type(module, &resident_spec, &resident_type) || add_file_format(module) ||
      ADD_WORDS(UPDATES) || ADD_NUMBER(LEAST_CAPACITY) ||
      PyModule_AddStringConstant(module, "RECORDS",
                                 PROGRAM_RECORDS(RECORD_LINE) RECORDS(RECORD_LINE)
                                     FLOW_RECORDS(RECORD_LINE) CUSTOM_RECORDS(RECORD_LINE)
                                         STATE_RECORDS(RECORD_LINE) FILE_RECORDS(RECORD_LINE)) ||
      ADD_WORDS(COMMANDS) || ADD_WORDS(OPERATORS) || ADD_WORDS(ENTRY_TYPES) ||
      ADD_WORDS(STORAGES) || ADD_NUMBER(PROGRAM_MAGIC) || watch_main_thread() ||
      ADD_WORDS(SPACES) || ADD_WORDS(KERNELS) || ADD_WORDS(ACTIVATIONS) || ADD_WORDS(REDUCTIONS) ||
      ADD_WORDS(NORMS) || ADD_WORDS(ISAS) || ADD_WORDS(DOTS) || ADD_WORDS(COMBINES) ||
      ADD_WORDS(ELEMENTS) || ADD_NUMBER(ITEM_RANK) || ADD_NUMBER(KERNEL_SCRATCH) ||
      ADD_NUMBER(CANDIDATE_FIELDS) || ADD_NUMBER(CANDIDATE_SLACK) || ADD_NUMBER(MAX_CHAIN) ||
      ADD_NUMBER(MAX_OPERANDS) || ADD_WORDS(PLACES) || ADD_NUMBER(MAX_THREADS) ||
      ADD_NUMBER(GATHERED_BYTES) || ADD_NUMBER(ATTENTION_ROWS) || ADD_NUMBER(FOURIER_SLACK) ||
      ADD_NUMBER(MAX_DEPTHWISE_TAPS) || ADD_WORDS(FORMATS) || ADD_NUMBER(BLOCK_TAIL) ||
      ADD_NUMBER(MAX_BLOCK) || ADD_NUMBER(KERNEL_custom) || ADD_NUMBER(FUNCTION_SIZE) ||
      ADD_NUMBER(MAX_CROSSED_TERMS) || ADD_NUMBER(FULL_TERM) || ADD_NUMBER(MOST_FEW_OUTPUTS) ||
      PyModule_AddStringConstant(module, "STRIP_SHAPES", STRIP_SHAPES(SHAPE_WORD)))
    Py_CLEAR(module);
  return module;
}
