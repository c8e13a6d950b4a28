// The base class of Session. A call whose arrays need no conversion, and whose sizes some program
// accepts, never enters Python.
#include "binding.h"

typedef struct Caller {
  PyObject_HEAD
  // A tuple of programs, and the position of the one that ran last.
  PyObject *programs;
  Py_ssize_t recent;
} Caller;

bool read_inputs(const ProgramObject *self, PyObject *arrays, char **ports, int64_t *sizes) {
  const Program *program = &self->program;
  for (int64_t i = 0; i < program->header->sizes; i++) sizes[i] = -1;
  for (Py_ssize_t i = 0; i < Py_SIZE(arrays); i++) {
    PyArrayObject *array = (PyArrayObject *)PyTuple_GetItem(arrays, i);
    if (!PyArray_CheckExact(array) || !suits_port(self, i, array)) return false;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
      if (!xg_match_dim(program, &program->ports[i], axis, PyArray_DIM(array, axis), sizes))
        return false;
    ports[i] = PyArray_DATA(array);
  }
  return true;
}

static PyObject *add_output(const ProgramObject *self, const Instance *instance, int64_t index,
                            char **ports) {
  PyObject *array = new_output(self, instance, index);
  if (array) ports[index] = PyArray_DATA((PyArrayObject *)array);
  return array;
}

PyObject *new_outputs(const ProgramObject *self, const Instance *instance, Py_ssize_t count,
                      char **ports) {
  const Py_ssize_t first = self->program.header->inputs;
  if (count == 1) return add_output(self, instance, first, ports);
  PyObject *outputs = PyTuple_New(count);
  for (Py_ssize_t i = 0; outputs && i < count; i++) {
    PyObject *array = add_output(self, instance, first + i, ports);
    if (!array || PyTuple_SetItem(outputs, i, array)) Py_CLEAR(outputs);
  }
  return outputs;
}

static PyObject *run_plain(ProgramObject *self, Instance *instance, char **ports) {
  PyObject *outputs = new_outputs(self, instance, self->program.header->outputs, ports);
  if (!outputs) PyErr_Clear(); // Python says what was too large.
  Run run = {.ports = ports};
  if (outputs && !run_instance(self, instance, &run, 1, NULL)) Py_CLEAR(outputs);
  return outputs;
}

// A flow makes its outputs as it goes.
static PyObject *run_flow(ProgramObject *self, Instance *instance, char **ports) {
  const Header *header = self->program.header;
  for (int64_t i = 0; i < header->outputs; i++) ports[header->inputs + i] = NULL;
  PythonCaller caller;
  if (!start_caller(&caller, self, NULL)) return NULL;
  Run run = {.ports = ports, .caller = &caller.base};
  PyObject *outputs = !run_instance(self, instance, &run, 1, NULL) ? NULL
                      : header->outputs == 1 ? Py_NewRef(PyList_GetItem(caller.outputs, 0))
                                             : PyList_AsTuple(caller.outputs);
  Py_DECREF(caller.outputs);
  return outputs;
}

Instance *pick_instance(PyObject *programs, Py_ssize_t *recent, const int64_t *sizes) {
  for (Py_ssize_t tried = 0; tried < Py_SIZE(programs); tried++, ++*recent) {
    if (*recent >= Py_SIZE(programs)) *recent = 0;
    Instance *instance = take_instance((ProgramObject *)PyTuple_GetItem(programs, *recent), sizes);
    if (instance || PyErr_Occurred()) return instance;
  }
  return *recent = 0, NULL;
}

// Returns NULL, with no exception set, if Python must take the call.
static PyObject *run_with(Caller *self, PyObject *programs, ProgramObject *program,
                          PyObject *arguments, char **ports, int64_t *sizes) {
  if (Py_SIZE(arguments) != program->program.header->inputs ||
      !read_inputs(program, arguments, ports, sizes))
    return NULL;
  Instance *instance = pick_instance(programs, &self->recent, sizes);
  if (!instance) return NULL;
  program = object_of(instance);
  PyObject *outputs = program->find_block ? run_flow(program, instance, ports)
                                          : run_plain(program, instance, ports);
  xg_return_instance(instance);
  return outputs;
}

static PyObject *run_directly(Caller *self, PyObject *arguments) {
  enum { FEW_WORDS = 64 };
  // Another thread may replace the programs while one runs.
  PyObject *programs = Py_NewRef(self->programs), *outputs = NULL;
  ProgramObject *program = (ProgramObject *)PyTuple_GetItem(programs, self->recent);
  const size_t ports = (size_t)program->program.port_count;
  const size_t sizes = (size_t)program->program.header->sizes;
  if (ports <= FEW_WORDS && sizes <= FEW_WORDS) {
    char *addresses[FEW_WORDS];
    int64_t numbers[FEW_WORDS];
    outputs = run_with(self, programs, program, arguments, addresses, numbers);
  } else {
    int64_t *words = PyMem_Calloc(sizes + ports, sizeof *words);
    if (words)
      outputs = run_with(self, programs, program, arguments, (char **)(words + sizes), words);
    PyMem_Free(words);
  }
  Py_DECREF(programs);
  return outputs;
}

void explain_failure(PyObject *object, const char *method, PyObject *arguments) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject *declined = PyObject_CallMethod(object, method, "OO", error, arguments);
  if (declined) {
    Py_DECREF(declined);
    PyErr_Restore(type, error, traceback);
    return;
  }
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
}

static PyObject *caller_call(Caller *self, PyObject *arguments, PyObject *keywords) {
  PyObject *result = keywords || !self->programs ? NULL : run_directly(self, arguments);
  if (result) return result;
  if (PyErr_Occurred()) return explain_failure((PyObject *)self, "_explain", arguments), NULL;
  PyObject *method = PyObject_GetAttrString((PyObject *)self, "_call");
  result = method ? PyObject_Call(method, arguments, keywords) : NULL;
  Py_XDECREF(method);
  return result;
}

// A call's arrays are matched against one program, and may then run on any.
static bool takes_same_arrays(const ProgramObject *self, const ProgramObject *other) {
  const Program *a = &self->program, *b = &other->program;
  const int64_t inputs = a->header->inputs, named = a->header->sizes;
  if (inputs != b->header->inputs || named != b->header->sizes || a->port_count != b->port_count)
    return false;
  for (int64_t i = 0; i < inputs; i++) {
    const Port *ours = &a->ports[i], *theirs = &b->ports[i];
    if (ours->element_size != theirs->element_size || ours->rank != theirs->rank) return false;
    for (int axis = 0; axis < ours->rank; axis++) {
      const int64_t x = xg_dim_register(ours, axis) - 1, y = xg_dim_register(theirs, axis) - 1;
      if (x - named >= a->header->numbers || y - named >= b->header->numbers ||
          (x < named || y < named ? x != y : a->numbers[x - named] != b->numbers[y - named]))
        return false;
    }
  }
  return true;
}

static PyObject *caller_offer(Caller *self, PyObject *programs) {
  if (programs == self->programs) Py_RETURN_NONE;
  bool fit = PyTuple_CheckExact(programs);
  for (Py_ssize_t i = 0; fit && i < Py_SIZE(programs); i++) {
    ProgramObject *program = (ProgramObject *)PyTuple_GetItem(programs, i);
    fit = Py_TYPE((PyObject *)program) == program_type &&
          takes_same_arrays(program, (ProgramObject *)PyTuple_GetItem(programs, 0));
  }
  if (!fit) return PyErr_SetString(PyExc_TypeError, "give a tuple of one graph's programs"), NULL;
  PyObject *old = self->programs;
  self->programs = Py_SIZE(programs) ? Py_NewRef(programs) : NULL;
  self->recent = 0;
  Py_XDECREF(old);
  Py_RETURN_NONE;
}

static void caller_dealloc(Caller *self) {
  Py_XDECREF(self->programs);
  free_object((PyObject *)self);
}

static PyMethodDef caller_methods[] = {{"_offer", (PyCFunction)caller_offer, METH_O, NULL}, {0}};
PyType_Spec caller_spec = {"xgraph._native.Caller", sizeof(Caller), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           (PyType_Slot[]){{Py_tp_call, caller_call},
                                           {Py_tp_dealloc, caller_dealloc},
                                           {Py_tp_methods, caller_methods},
                                           {0}}};
