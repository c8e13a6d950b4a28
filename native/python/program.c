// Program, Workspace and Bound.
#include "binding.h"

#include <structmember.h>

#include "../cpu/executor.h"
#include "../runtime/state.h"

PyTypeObject *program_type, *workspace_type, *bound_type;

// Only this thread runs Python's signal handlers.
static unsigned long main_thread;

static void become_main_thread(void) { main_thread = PyThread_get_thread_ident(); }

int watch_main_thread(void) {
  PyObject *threading = PyImport_ImportModule("threading");
  PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
  PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
  if (ident) main_thread = PyLong_AsUnsignedLong(ident);
  Py_XDECREF(ident);
  Py_XDECREF(thread);
  Py_XDECREF(threading);
  xg_after_fork(become_main_thread);
  return PyErr_Occurred() ? -1 : 0;
}

void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

bool fail(const char *format, ...) {
  PyObject *errors = PyImport_ImportModule("xgraph.errors");
  PyObject *type = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
  va_list arguments;
  va_start(arguments, format);
  if (type) PyErr_FormatV(type, format, arguments);
  va_end(arguments);
  Py_XDECREF(type);
  Py_XDECREF(errors);
  return false;
}

static PyObject *workspace_close(WorkspaceObject *self, PyObject *Py_UNUSED(arguments)) {
  self->is_closed = true;
  xg_free_blocks(&self->workspace);
  Py_RETURN_NONE;
}

static void workspace_dealloc(WorkspaceObject *self) {
  xg_free_blocks(&self->workspace);
  free_object((PyObject *)self);
}

static PyMethodDef workspace_methods[] = {
    {"close", (PyCFunction)workspace_close, METH_NOARGS, NULL}, {0}};
PyType_Spec workspace_spec = {
    "xgraph._native.Workspace", sizeof(WorkspaceObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_dealloc, workspace_dealloc}, {Py_tp_methods, workspace_methods}, {0}}};

static bool handler_raised(void *state) {
  PyEval_RestoreThread(state);
  const bool raised = PyErr_Occurred() || PyErr_CheckSignals();
  PyEval_SaveThread();
  return raised;
}

static const char *time_runs(Instance *instance, const Run *run, long runs, double *seconds) {
  const Device *device = instance->program->device;
  if (device->time) return device->time(instance, run, runs, seconds);
  const double began = xg_seconds();
  while (runs-- > 0) PROPAGATE(device->run(instance, run));
  *seconds = xg_seconds() - began;
  return NULL;
}

bool run_instance(ProgramObject *self, Instance *instance, Run *run, long runs, double *seconds) {
  Workspace *workspace = &self->workspace->workspace;
  const size_t size = instance->workspace_size;
  Block *block = size ? xg_take_block(workspace, size, instance->wants_huge_pages) : NULL;
  if (size && !block)
    return fail("out of memory: the run needs %zu bytes for intermediate values", size);
  run->workspace = block ? block->start : NULL;
  PyThreadState *state = instance->is_brief && runs == 1 ? NULL : PyEval_SaveThread();
  if (state && PyThread_get_thread_ident() == main_thread)
    run->should_stop = handler_raised, run->argument = state;
  const char *problem =
      seconds ? time_runs(instance, run, runs, seconds) : self->program.device->run(instance, run);
  if (state) PyEval_RestoreThread(state);
  if (block) xg_return_block(workspace, block, size);
  if (self->workspace->is_closed) xg_free_blocks(workspace);
  return !problem || (!PyErr_Occurred() && fail("%s", problem));
}

Instance *take_instance(ProgramObject *self, const int64_t *sizes) {
  Instance *instance = NULL;
  const char *problem = xg_take_instance(&self->program, sizes, &instance);
  if (problem && problem != XG_OTHER_SIZES) fail("%s", problem);
  return instance;
}

bool read_sizes(const ProgramObject *self, PyObject *given, int64_t *sizes) {
  const Py_ssize_t count = self->program.header->sizes;
  if (!PyTuple_Check(given) || PyTuple_Size(given) != count)
    return PyErr_SetString(PyExc_ValueError, "give a tuple with each dynamic size"), false;
  for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
    sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(given, i));
  return !PyErr_Occurred();
}

// `take_instance` for a tuple of sizes.
static Instance *instance_for(ProgramObject *self, PyObject *given) {
  int64_t *sizes = PyMem_Calloc((size_t)self->program.header->sizes, sizeof *sizes);
  if (!sizes) return PyErr_NoMemory(), NULL;
  Instance *instance = read_sizes(self, given, sizes) ? take_instance(self, sizes) : NULL;
  PyMem_Free(sizes);
  return instance;
}

static PyObject *output_shapes(const Instance *instance) {
  const Program *program = instance->program;
  PyObject *shapes = PyTuple_New(program->header->outputs);
  for (Py_ssize_t i = 0; shapes && i < program->header->outputs; i++) {
    int64_t dims[MAX_RANK];
    xg_port_shape(instance, program->header->inputs + i, dims);
    PyObject *shape = as_tuple(dims, program->ports[program->header->inputs + i].rank);
    if (!shape || PyTuple_SetItem(shapes, i, shape)) Py_CLEAR(shapes);
  }
  return shapes;
}

static PyObject *program_measure(ProgramObject *self, PyObject *sizes) {
  Instance *instance = instance_for(self, sizes);
  if (!instance) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  PyObject *result = Py_BuildValue("NL", output_shapes(instance),
                                   (long long)instance->registers[self->program.header->arena]);
  xg_return_instance(instance);
  return result;
}

// An instance with the addresses of its ports.
typedef struct Bound {
  PyObject_HEAD
  // NULL once it is closed.
  ProgramObject *program;
  Instance *instance;
  PyObject *data;
  // NULL, or what `explain_failure` calls.
  PyObject *explain;
  char **ports;
  bool *on_device;
  // How many calls are under way. Only the first may use the instance.
  int calls;
  bool is_closed;
  PyObject *weak_references;
} Bound;

// Each item is an array, an address on the device, or None for an output that a flow is to make.
static bool read_ports(Bound *self) {
  const Program *program = &self->program->program;
  const Py_ssize_t count = program->port_count;
  if (!(self->ports = PyMem_Calloc((size_t)count, sizeof(char *) + sizeof(bool))))
    return PyErr_NoMemory(), false;
  bool fit = PyTuple_Size(self->data) == count;
  for (Py_ssize_t i = 0; fit && i < count; i++) {
    PyObject *item = PyTuple_GetItem(self->data, i);
    if (item == Py_None && self->program->find_block && i >= program->header->inputs) continue;
    if (PyLong_Check(item)) {
      self->on_device = (bool *)(self->ports + count);
      self->on_device[i] = true;
      self->ports[i] = PyLong_AsVoidPtr(item);
      continue;
    }
    PyArrayObject *array = (PyArrayObject *)item;
    fit = PyArray_Check(item) && suits_port(self->program, i, array) &&
          (i < program->header->inputs || PyArray_ISWRITEABLE(array));
    for (int axis = 0; fit && axis < PyArray_NDIM(array); axis++)
      fit = PyArray_DIM(array, axis) ==
            self->instance->registers[xg_dim_register(&program->ports[i], axis)];
    if (fit) self->ports[i] = PyArray_DATA(array);
  }
  if (!fit) PyErr_SetString(PyExc_ValueError, "the arrays do not fit the program");
  return !PyErr_Occurred();
}

static PyObject *program_bind(ProgramObject *self, PyObject *arguments) {
  PyObject *sizes, *data;
  if (!PyArg_ParseTuple(arguments, "OO!", &sizes, &PyTuple_Type, &data)) return NULL;
  Bound *bound = (Bound *)PyType_GenericAlloc(bound_type, 0);
  if (!bound) return NULL;
  bound->program = (ProgramObject *)Py_NewRef((PyObject *)self);
  bound->data = Py_NewRef(data);
  bound->instance = instance_for(self, sizes);
  if (!bound->instance && !PyErr_Occurred()) fail("%s", XG_OTHER_SIZES);
  if (!bound->instance || !read_ports(bound)) Py_CLEAR(bound);
  return (PyObject *)bound;
}

// Each item is a contiguous array, or else an address and a size.
static Region *read_constants(PyObject *items) {
  const Py_ssize_t count = PyTuple_Size(items);
  Region *regions = PyMem_Calloc((size_t)count, sizeof *regions);
  if (!regions) return PyErr_NoMemory(), NULL;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *item = PyTuple_GetItem(items, i);
    PyArrayObject *array = (PyArrayObject *)item;
    unsigned long long address;
    long long size;
    if (PyArray_Check(item) && PyArray_IS_C_CONTIGUOUS(array))
      regions[i] = (Region){PyArray_DATA(array), PyArray_NBYTES(array)};
    else if (PyArg_Parse(item, "(KL)", &address, &size))
      regions[i] = (Region){(char *)(uintptr_t)address, size};
    else
      return PyMem_Free(regions), NULL;
  }
  return regions;
}

static bool load(ProgramObject *self, PyObject *arguments) {
  PyObject *constants, *dtypes, *kind = Py_None, *owner;
  const char *bytes;
  Py_ssize_t size;
  int is_layout = false;
  if (!PyArg_ParseTuple(arguments, "SO!O!O!|OOp", &owner, &PyTuple_Type, &constants, &PyTuple_Type,
                        &dtypes, workspace_type, &self->workspace, &kind, &(PyObject *){NULL},
                        &is_layout) ||
      PyBytes_AsStringAndSize(owner, (char **)&bytes, &size))
    return false;
  self->arguments = Py_NewRef(arguments);
  const Device *device = &xg_cpu;
  void *context = NULL;
  if (PyCallable_Check(kind)) {
    serve_blocks(self, kind);
    device = &xg_flow, context = &self->blocks;
  } else if (kind != Py_None && (device = PyCapsule_GetPointer(kind, "xgraph.device"))) {
    context = PyCapsule_GetContext(kind);
  }
  if (device && is_layout) self->home = device, device = &xg_state_layout;
  const Region *regions = self->program.constants = device ? read_constants(constants) : NULL;
  if (!regions) return false;
  const char *problem = xg_load(&self->program, device, context, (Region){(char *)bytes, size},
                                regions, PyTuple_Size(constants));
  if (problem) return fail("the program cannot be loaded: %s", problem);
  self->program.run_count = &self->workspace->run_count;
  const Py_ssize_t count = self->program.port_count;
  if (!(self->dtypes = PyMem_Calloc((size_t)count, sizeof *self->dtypes)))
    return PyErr_NoMemory(), false;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *dtype = PyTuple_Size(dtypes) == count ? PyTuple_GetItem(dtypes, i) : Py_None;
    self->dtypes[i] = (PyArray_Descr *)dtype;
    if (!PyArray_DescrCheck(dtype) ||
        PyDataType_ELSIZE(self->dtypes[i]) != self->program.ports[i].element_size)
      return fail("the program is for other inputs or outputs");
  }
  return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *arguments,
                             PyObject *Py_UNUSED(keywords)) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && !load((ProgramObject *)self, arguments)) Py_CLEAR(self);
  return self;
}

static void program_dealloc(ProgramObject *self) {
  xg_free_spare_instances(&self->program);
  PyMem_Free((void *)self->program.constants);
  PyMem_Free(self->dtypes);
  Py_XDECREF(self->arguments);
  free_object((PyObject *)self);
}

static PyObject *program_accepts(ProgramObject *self, PyObject *given) {
  PyArrayObject *points =
      (PyArrayObject *)PyArray_FROMANY(given, NPY_INT64, 2, 2, NPY_ARRAY_CARRAY);
  if (!points) return NULL;
  const npy_intp count = PyArray_DIM(points, 0), width = PyArray_DIM(points, 1);
  Instance *instance =
      width == self->program.header->sizes ? xg_new_instance(&self->program) : NULL;
  PyObject *answers = instance ? PyArray_SimpleNew(1, &count, NPY_BOOL)
                               : PyErr_Format(PyExc_ValueError, "give a column for each size");
  for (npy_intp i = 0; answers && i < count; i++)
    ((npy_bool *)PyArray_DATA((PyArrayObject *)answers))[i] =
        xg_passes_guards(instance, (const int64_t *)PyArray_DATA(points) + i * width);
  xg_free_instance(instance);
  Py_DECREF((PyObject *)points);
  return answers;
}

static PyMethodDef program_methods[] = {{"accepts", (PyCFunction)program_accepts, METH_O, NULL},
                                        {"measure", (PyCFunction)program_measure, METH_O, NULL},
                                        {"bind", (PyCFunction)program_bind, METH_VARARGS, NULL},
                                        {0}};
PyType_Spec program_spec = {"xgraph._native.Program", sizeof(ProgramObject), 0, Py_TPFLAGS_DEFAULT,
                            (PyType_Slot[]){{Py_tp_new, program_new},
                                            {Py_tp_dealloc, program_dealloc},
                                            {Py_tp_methods, program_methods},
                                            {0}}};

static void release(Bound *self) {
  if (self->instance) xg_return_instance(self->instance);
  self->instance = NULL;
  Py_CLEAR(self->data);
  Py_CLEAR(self->explain);
  Py_CLEAR(self->program);
}

// Returns None, or for a flow the list of the outputs that it made. A flow gives the seconds of its
// stages to an observer.
static PyObject *run_bound(Bound *self, long runs, double *seconds, double *stage_seconds,
                           PyObject *observer) {
  if (self->is_closed) return fail("the session is closed"), NULL;
  Instance *own = self->instance;
  Instance *instance = self->calls ? take_instance(self->program, own->registers + 1) : own;
  if (!instance) return NULL;
  self->calls++;
  PythonCaller caller;
  Run run = {.ports = self->ports, .on_device = self->on_device, .stage_seconds = stage_seconds};
  if (!self->program->find_block)
    caller.outputs = Py_NewRef(Py_None);
  else if (start_caller(&caller, self->program, observer))
    run.caller = &caller.base;
  if (caller.outputs && !run_instance(self->program, instance, &run, runs, seconds))
    Py_CLEAR(caller.outputs);
  if (instance != own) xg_return_instance(instance);
  if (!--self->calls && self->is_closed) release(self);
  return caller.outputs;
}

static PyObject *bound_call(Bound *self, PyObject *arguments, PyObject *keywords) {
  if (Py_SIZE(arguments) || (keywords && PyDict_Size(keywords)))
    return PyErr_SetString(PyExc_TypeError, "a bound session takes no arguments"), NULL;
  PyObject *result = run_bound(self, 1, NULL, NULL, NULL);
  if (!result && self->explain) explain_failure((PyObject *)self, "explain", arguments);
  return result;
}

static PyObject *bound_observe(Bound *self, PyObject *observer) {
  return run_bound(self, 1, NULL, NULL, observer);
}

static PyObject *bound_time(Bound *self, PyObject *given) {
  const long runs = PyLong_AsLong(given);
  double seconds;
  PyObject *ran = PyErr_Occurred() ? NULL : run_bound(self, runs, &seconds, NULL, NULL);
  Py_XDECREF(ran);
  return ran ? PyFloat_FromDouble(seconds) : NULL;
}

static PyObject *bound_time_stages(Bound *self, PyObject *Py_UNUSED(arguments)) {
  npy_intp most = self->program ? xg_most_stages(&self->program->program) : 0;
  PyObject *seconds = PyArray_ZEROS(1, &most, NPY_DOUBLE, 0);
  PyObject *ran =
      seconds ? run_bound(self, 1, NULL, PyArray_DATA((PyArrayObject *)seconds), NULL) : NULL;
  if (!ran) Py_CLEAR(seconds);
  Py_XDECREF(ran);
  return seconds;
}

static PyObject *bound_close(Bound *self, PyObject *Py_UNUSED(arguments)) {
  self->is_closed = true;
  if (!self->calls) release(self);
  Py_RETURN_NONE;
}

static void bound_dealloc(Bound *self) {
  PyObject_ClearWeakRefs((PyObject *)self);
  release(self);
  PyMem_Free(self->ports);
  free_object((PyObject *)self);
}

static PyMethodDef bound_methods[] = {
    {"observe", (PyCFunction)bound_observe, METH_O, NULL},
    {"time", (PyCFunction)bound_time, METH_O, NULL},
    {"time_stages", (PyCFunction)bound_time_stages, METH_NOARGS, NULL},
    {"close", (PyCFunction)bound_close, METH_NOARGS, NULL},
    {0}};
static PyMemberDef bound_members[] = {
    {"explain", T_OBJECT_EX, offsetof(Bound, explain), 0, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Bound, weak_references), READONLY, NULL},
    {0}};
PyType_Spec bound_spec = {"xgraph._native.Bound", sizeof(Bound), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          (PyType_Slot[]){{Py_tp_call, bound_call},
                                          {Py_tp_dealloc, bound_dealloc},
                                          {Py_tp_methods, bound_methods},
                                          {Py_tp_members, bound_members},
                                          {0}}};
