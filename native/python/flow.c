// Serves a flow from Python. A flow runs without the GIL, so each of these takes it.
#include "binding.h"

PyObject *as_tuple(const int64_t *numbers, int64_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) {
    PyObject *number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyTuple_SetItem(tuple, i, number)) Py_CLEAR(tuple);
  }
  return tuple;
}

// The instance keeps a reference to its program.
static Instance *borrow(BlockSource *source, int64_t block, int64_t call, const int64_t *sizes,
                        int64_t count) {
  (void)block;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *found = PyObject_CallFunction(OWNER(source, ProgramObject, blocks)->find_block, "LN",
                                          (long long)call, as_tuple(sizes, count));
  ProgramObject *program = (ProgramObject *)found;
  const bool fits =
      found && Py_TYPE(found) == program_type && program->program.header->sizes == count;
  Instance *instance = fits ? take_instance(program, sizes) : NULL;
  if (!instance) Py_XDECREF(found);
  PyGILState_Release(gil);
  return instance;
}

static void give_back(Instance *instance) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  ProgramObject *program = object_of(instance);
  xg_return_instance(instance);
  Py_DECREF((PyObject *)program);
  PyGILState_Release(gil);
}

void serve_blocks(ProgramObject *flow, PyObject *find_block) {
  flow->find_block = find_block;
  flow->blocks = (BlockSource){borrow, give_back, &flow->workspace->is_closed};
}

static char *make_output(FlowCaller *base, int64_t output, const Instance *block, int64_t port) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *array = new_output(object_of(block), block, port);
  char *data = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
  if (array)
    PyList_SetItem(((PythonCaller *)base)->outputs, output, array);
  else
    PyErr_Clear(); // The flow says what was too large.
  PyGILState_Release(gil);
  return data;
}

static bool observe(FlowCaller *base, int64_t call, const Instance *block, const double *seconds) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  const Program *program = block->program;
  PyObject *result = PyObject_CallFunction(
      ((PythonCaller *)base)->observer, "LONy#", (long long)call, object_of(block),
      as_tuple(block->registers + 1, program->header->sizes), (const char *)seconds,
      (Py_ssize_t)(xg_most_stages(program) * (int64_t)sizeof *seconds));
  Py_XDECREF(result);
  PyGILState_Release(gil);
  return result;
}

bool start_caller(PythonCaller *caller, const ProgramObject *flow, PyObject *observer) {
  const Py_ssize_t count = flow->program.header->outputs;
  *caller = (PythonCaller){{make_output, observer ? observe : NULL}, PyList_New(count), observer};
  for (Py_ssize_t i = 0; caller->outputs && i < count; i++)
    PyList_SetItem(caller->outputs, i, Py_NewRef(Py_None));
  return caller->outputs;
}
