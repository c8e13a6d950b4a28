// Resident: a state's values on a session's device. Python lets one thread at a time use it.
#include "binding.h"

#include "../runtime/state.h"

typedef struct Resident {
  PyObject_HEAD
  ProgramObject *layout;
  State *state;
  // The position of the program that ran last.
  Py_ssize_t recent;
} Resident;

// Copying may take long.
#define WITHOUT_GIL(statement)                                                                     \
  Py_BEGIN_ALLOW_THREADS                                                                           \
  statement;                                                                                       \
  Py_END_ALLOW_THREADS

static PyObject *none_unless(const char *problem) {
  return problem ? (fail("%s", problem), NULL) : Py_NewRef(Py_None);
}

static Resident *new_resident(PyTypeObject *type, ProgramObject *layout) {
  Resident *self = (Resident *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->layout = (ProgramObject *)Py_NewRef((PyObject *)layout);
  if ((self->state = xg_new_state(&layout->program, layout->home))) return self;
  Py_DECREF((PyObject *)self);
  return PyErr_NoMemory(), NULL;
}

static PyObject *resident_new(PyTypeObject *type, PyObject *arguments,
                              PyObject *Py_UNUSED(keywords)) {
  ProgramObject *layout;
  if (!PyArg_ParseTuple(arguments, "O!", program_type, &layout)) return NULL;
  if (!layout->home) return PyErr_SetString(PyExc_TypeError, "give a state's layout"), NULL;
  return (PyObject *)new_resident(type, layout);
}

static void resident_dealloc(Resident *self) {
  xg_free_state(self->state);
  Py_XDECREF((PyObject *)self->layout);
  free_object((PyObject *)self);
}

static PyObject *resident_copy(Resident *self, PyObject *Py_UNUSED(arguments)) {
  Resident *copy = new_resident(Py_TYPE((PyObject *)self), self->layout);
  if (!copy) return NULL;
  const char *problem;
  WITHOUT_GIL(problem = xg_copy_state(copy->state, self->state))
  if (problem) Py_CLEAR(copy);
  return problem ? none_unless(problem) : (PyObject *)copy;
}

static PyObject *resident_sizes(Resident *self, PyObject *Py_UNUSED(arguments)) {
  return as_tuple(self->state->sizes, self->layout->program.header->sizes);
}

static PyObject *resident_is_spoiled(Resident *self, PyObject *Py_UNUSED(arguments)) {
  return PyBool_FromLong(self->state->is_spoiled);
}

// A tuple with None or a dense array for each value. The caller frees the result.
static HostValue *read_values(const Resident *self, PyObject *arrays) {
  const int64_t count = xg_value_count(self->state);
  HostValue *values = PyMem_Calloc((size_t)count, sizeof *values);
  if (!values) return PyErr_NoMemory(), NULL;
  bool fit = PyTuple_Check(arrays) && PyTuple_Size(arrays) == count;
  for (Py_ssize_t i = 0; fit && i < count; i++) {
    PyArrayObject *array = (PyArrayObject *)PyTuple_GetItem(arrays, i);
    if ((PyObject *)array == Py_None) continue;
    if ((fit = PyArray_Check((PyObject *)array) && suits_port(self->layout, i, array)))
      values[i] = (HostValue){PyArray_DATA(array), (const int64_t *)PyArray_DIMS(array)};
  }
  if (fit) return values;
  PyMem_Free(values);
  return PyErr_SetString(PyExc_ValueError, "the arrays do not fit the state"), NULL;
}

static PyObject *resident_change(Resident *self, PyObject *arguments) {
  PyObject *sizes, *arrays;
  State *state = self->state;
  if (!PyArg_ParseTuple(arguments, "OO", &sizes, &arrays) ||
      !read_sizes(self->layout, sizes, state->run_sizes))
    return NULL;
  HostValue *values = read_values(self, arrays);
  if (!values) return NULL;
  const char *problem;
  WITHOUT_GIL(problem = xg_change_state(state, state->run_sizes, values))
  PyMem_Free(values);
  return none_unless(problem);
}

static PyObject *resident_read(Resident *self, PyObject *given) {
  const Py_ssize_t value = PyLong_AsSsize_t(given);
  int64_t shape[MAX_RANK];
  if (!xg_within(value, xg_value_count(self->state)) || !xg_value_shape(self->state, value, shape))
    return PyErr_SetString(PyExc_ValueError, "the state has no such value yet"), NULL;
  PyObject *array = new_array(self->layout, value, shape, NULL);
  if (!array) return NULL;
  char *data = PyArray_DATA((PyArrayObject *)array);
  const char *problem;
  WITHOUT_GIL(problem = xg_read_value(self->state, value, data))
  if (problem) Py_CLEAR(array);
  return problem ? none_unless(problem) : array;
}

static const char *plan_with_room(State *state) {
  bool has_room;
  const char *problem = xg_plan_run(state, &has_room);
  if (!problem && !has_room) {
    WITHOUT_GIL(problem = xg_make_room(state))
  }
  return problem;
}

static PyObject *resident_plan(Resident *self, PyObject *sizes) {
  State *state = self->state;
  if (!read_sizes(self->layout, sizes, state->run_sizes)) return NULL;
  const char *problem = plan_with_room(state);
  return problem ? none_unless(problem)
                 : as_tuple(state->run_sizes, xg_run_size_count(&self->layout->program));
}

static void release_capsule(PyObject *capsule) {
  xg_release_allocation(PyCapsule_GetPointer(capsule, NULL));
}

// None, an array, or an address on the device with an object that keeps it valid.
static PyObject *as_port(const Resident *self, int64_t value, const Holder *holder) {
  if (!holder || !holder->allocation) Py_RETURN_NONE;
  PyObject *keeper = PyCapsule_New(holder->allocation, NULL, release_capsule);
  if (!keeper) return NULL;
  xg_retain_allocation(holder->allocation);
  if (self->layout->home->release)
    return Py_BuildValue("NN", PyLong_FromVoidPtr(holder->address), keeper);
  PyObject *array = new_array(self->layout, value, holder->shape, holder->address);
  if (!array) return Py_DECREF(keeper), NULL;
  if (PyArray_SetBaseObject((PyArrayObject *)array, keeper)) Py_CLEAR(array);
  return array;
}

static PyObject *resident_ports(Resident *self, PyObject *Py_UNUSED(arguments)) {
  const int64_t count = xg_value_count(self->state);
  PyObject *ports = PyList_New(2 * count);
  for (int64_t i = 0; ports && i < 2 * count; i++) {
    const Holder *holder =
        i < count ? &self->state->values[i] : xg_update_holder(self->state, i - count);
    PyObject *port = as_port(self, i % count, holder);
    if (!port || PyList_SetItem(ports, i, port)) Py_CLEAR(ports);
  }
  return ports;
}

static PyObject *resident_start(Resident *self, PyObject *Py_UNUSED(arguments)) {
  xg_start_update(self->state);
  Py_RETURN_NONE;
}

static PyObject *resident_finish(Resident *self, PyObject *open) {
  HostValue *values = read_values(self, open);
  if (!values) return NULL;
  const char *problem = xg_finish_update(self->state, values);
  PyMem_Free(values);
  return none_unless(problem);
}

static PyObject *run_instance_with_state(State *state, ProgramObject *program, Instance *instance,
                                         char **ports) {
  const Header *header = program->program.header;
  bool *on_device = (bool *)(ports + program->program.port_count);
  const char *problem = xg_connect_state(state, instance, ports, on_device);
  if (problem) return none_unless(problem);
  PyObject *outputs =
      new_outputs(program, instance, header->outputs - xg_value_count(state), ports);
  if (!outputs) return PyErr_Clear(), NULL; // Python says what was too large.
  Run run = {.ports = ports, .on_device = state->home.device->release ? on_device : NULL};
  xg_start_update(state);
  if (run_instance(program, instance, &run, 1, NULL))
    xg_finish_update(state, NULL);
  else
    Py_CLEAR(outputs);
  return outputs;
}

// A whole run, if its arrays need no conversion and one of the programs takes its sizes. Otherwise
// it returns None, and leaves the run and any explanation to Python.
static PyObject *resident_run(Resident *self, PyObject *arguments) {
  PyObject *programs, *inputs, *outputs = NULL;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &programs, &PyTuple_Type, &inputs))
    return NULL;
  if (!Py_SIZE(programs)) Py_RETURN_NONE;
  State *state = self->state;
  ProgramObject *program = (ProgramObject *)PyTuple_GetItem(programs, 0);
  const Program *first = &program->program;
  if (program->find_block || first->header->sizes != xg_run_size_count(&self->layout->program) ||
      Py_SIZE(inputs) != first->header->inputs - xg_value_count(state))
    Py_RETURN_NONE;
  char **ports = PyMem_Calloc((size_t)first->port_count, sizeof(char *) + sizeof(bool));
  if (!ports) return PyErr_NoMemory();
  Instance *instance =
      read_inputs(program, inputs, ports, state->run_sizes) && !plan_with_room(state)
          ? pick_instance(programs, &self->recent, state->run_sizes)
          : NULL;
  if (instance) {
    outputs = run_instance_with_state(state, object_of(instance), instance, ports);
    xg_return_instance(instance);
  }
  PyMem_Free(ports);
  return outputs || PyErr_Occurred() ? outputs : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"copy", (PyCFunction)resident_copy, METH_NOARGS, NULL},
                                {"sizes", (PyCFunction)resident_sizes, METH_NOARGS, NULL},
                                {"is_spoiled", (PyCFunction)resident_is_spoiled, METH_NOARGS, NULL},
                                {"change", (PyCFunction)resident_change, METH_VARARGS, NULL},
                                {"read", (PyCFunction)resident_read, METH_O, NULL},
                                {"plan", (PyCFunction)resident_plan, METH_O, NULL},
                                {"ports", (PyCFunction)resident_ports, METH_NOARGS, NULL},
                                {"start", (PyCFunction)resident_start, METH_NOARGS, NULL},
                                {"finish", (PyCFunction)resident_finish, METH_O, NULL},
                                {"run", (PyCFunction)resident_run, METH_VARARGS, NULL},
                                {0}};
PyType_Spec resident_spec = {"xgraph._native.Resident", sizeof(Resident), 0, Py_TPFLAGS_DEFAULT,
                             (PyType_Slot[]){{Py_tp_new, resident_new},
                                             {Py_tp_dealloc, resident_dealloc},
                                             {Py_tp_methods, methods},
                                             {0}}};
