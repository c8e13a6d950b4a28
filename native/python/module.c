// The module xgraph._native: its types, and the names and numbers that Python needs to write
// programs.
#define IMPORTS_NUMPY
#include "binding.h"

#include "../cpu/executor.h"
#include "../runtime/threads.h"

#define NAME(name) #name,

static PyObject *describe_dots(const Dot *const *dots) {
  static const char *const forms[] = {FORMS(NAME)};
  PyObject *list = PyList_New(0);
  for (const Dot *dot; list && (dot = *dots++);) {
    PyObject *item =
        Py_BuildValue("ssiiiiN", dot->dtype, forms[dot->form], dot->lanes, dot->vectors,
                      dot->rows[dot->vectors - 1], dot->taps, PyBool_FromLong(dot->signed_input));
    if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

static PyObject *list_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  int count;
  const Isa *isas = xg_isas(&count);
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++) {
    PyObject *item = Py_BuildValue("sisN", isas[i].name, isas[i].set->lanes, isas[i].set->ops,
                                   describe_dots(isas[i].dots));
    if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
  }
  return list;
}

static PyObject *peak_rate(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int isa, kind, count;
  const Isa *isas = xg_isas(&count);
  if (!PyArg_ParseTuple(arguments, "ii", &isa, &kind)) return NULL;
  if (isa < 0 || isa >= count || kind < 0 || kind >= MAX_DOTS || !isas[isa].dots[kind])
    return PyErr_SetString(PyExc_ValueError, "no such dot"), NULL;
  double rate;
  Py_BEGIN_ALLOW_THREADS
  double began = xg_seconds(), multiply_adds = isas[isa].dots[kind]->spin();
  rate = 2 * multiply_adds / (xg_seconds() - began);
  Py_END_ALLOW_THREADS
  return PyFloat_FromDouble(rate);
}

static PyMethodDef functions[] = {
    {"isas", list_isas, METH_NOARGS, NULL}, {"peak_rate", peak_rate, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "xgraph._native", .m_size = -1,
                                 .m_methods = functions};

#define SHAPE_WORD(width, stride) #width "," #stride " "
#define ADD_WORDS(LIST) PyModule_AddStringConstant(module, #LIST, LIST(WORD))
#define ADD_NUMBER(name) PyModule_AddIntConstant(module, #name, name)

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
  *type = (PyTypeObject *)PyType_FromSpec(spec);
  return !*type || PyModule_AddType(module, *type);
}

PyMODINIT_FUNC PyInit__native(void) {
  if (PyArray_ImportNumPyAPI() < 0) return NULL;
  static PyTypeObject *caller_type;
  PyObject *module = PyModule_Create(&definition);
  if (!module || add_type(module, &program_spec, &program_type) ||
      add_type(module, &workspace_spec, &workspace_type) ||
      add_type(module, &bound_spec, &bound_type) || add_type(module, &caller_spec, &caller_type) ||
      PyModule_AddStringConstant(module, "RECORDS",
                                 PROGRAM_RECORDS(RECORD_LINE) RECORDS(RECORD_LINE)) ||
      ADD_WORDS(OPERATORS) || ADD_WORDS(ENTRY_TYPES) || ADD_WORDS(STORAGES) ||
      ADD_NUMBER(PROGRAM_MAGIC) || watch_main_thread() || ADD_WORDS(SPACES) || ADD_WORDS(KERNELS) ||
      ADD_WORDS(ACTIVATIONS) || ADD_WORDS(REDUCTIONS) || ADD_WORDS(NORMS) || ADD_WORDS(TRIANGLES) ||
      ADD_WORDS(COMBINES) || ADD_WORDS(ELEMENTS) || ADD_NUMBER(ITEM_RANK) ||
      ADD_NUMBER(MAX_CHAIN) || ADD_NUMBER(MAX_OPERANDS) || ADD_WORDS(PLACES) ||
      ADD_NUMBER(MAX_THREADS) || ADD_NUMBER(GATHERED_BYTES) || ADD_NUMBER(MAX_DEPTHWISE_TAPS) ||
      PyModule_AddStringConstant(module, "STRIP_SHAPES", STRIP_SHAPES(SHAPE_WORD)))
    Py_CLEAR(module);
  return module;
}
