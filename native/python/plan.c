// Plan, Workspace and Bound.
#include "binding.h"

#include <stdlib.h>
#include <structmember.h>
#include <sys/mman.h>

#include "../cpu/threads.h"

PyTypeObject *plan_type, *workspace_type, *bound_type;

typedef struct Block {
  struct Block *next;
  char *memory;
  size_t size;
} Block;

enum { HUGE_PAGE = 2 << 20 };

void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

static void free_block(Block *block) {
  munmap(block->memory, block->size + HUGE_PAGE);
  free(block);
}

static char *block_start(const Block *block) {
  return block->memory + -(uintptr_t)block->memory % HUGE_PAGE;
}

static Block *take_block(Workspace *workspace, size_t size, bool large) {
  Block *block = workspace->spare;
  if (block) {
    workspace->spare = block->next;
    if (block->size >= size) return block;
    free_block(block);
  }
  // Whole huge pages: the caches are indexed by physical address, and hold these without conflicts.
  size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  if (!(block = malloc(sizeof *block))) return NULL;
  *block = (Block){
      NULL,
      mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      size};
  if (block->memory == MAP_FAILED) return free(block), NULL;
#ifdef MADV_HUGEPAGE
  if (large) madvise(block_start(block), size, MADV_HUGEPAGE);
#endif
  return block;
}

static PyObject *workspace_release(Workspace *self, PyObject *Py_UNUSED(arguments)) {
  for (Block *block; (block = self->spare); free_block(block)) self->spare = block->next;
  Py_RETURN_NONE;
}

static void workspace_dealloc(Workspace *self) {
  Py_DECREF(workspace_release(self, NULL));
  free_object((PyObject *)self);
}

static PyMethodDef workspace_methods[] = {
    {"release", (PyCFunction)workspace_release, METH_NOARGS, NULL}, {0}};
PyType_Spec workspace_spec = {
    "xgraph._cpu.Workspace", sizeof(Workspace), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_dealloc, workspace_dealloc}, {Py_tp_methods, workspace_methods}, {0}}};

// Raises what the function `name` of xgraph.cpu.failures returns.
static bool fail(const char *name, size_t detail) {
  PyObject *module = PyImport_ImportModule("xgraph.cpu.failures");
  PyObject *error = module ? PyObject_CallMethod(module, name, "n", (Py_ssize_t)detail) : NULL;
  if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_XDECREF(error);
  Py_XDECREF(module);
  return false;
}

bool run_plan(PlanObject *self, char *const *externals, long runs, double *seconds,
              double *stage_seconds) {
  const Plan *plan = &self->plan;
  size_t size = xg_workspace_size(plan);
  bool in_range = true,
       large = plan->arena_size + plan->scratch_size - KERNEL_SCRATCH > HUGE_PAGE / 16;
  Block *block = take_block(self->workspace, size, large);
  if (!block) return fail("out_of_memory", size);
  PyThreadState *state = self->brief && runs == 1 ? NULL : PyEval_SaveThread();
  double began = seconds ? xg_seconds() : 0;
  while (runs-- > 0) in_range &= xg_run_plan(plan, externals, block_start(block), stage_seconds);
  if (seconds) *seconds = xg_seconds() - began;
  if (state) PyEval_RestoreThread(state);
  block->next = self->workspace->spare;
  self->workspace->spare = block;
  return in_range || fail("index_out_of_range", 0);
}

bool fits_port(const Port *port, PyObject *object) {
  PyArrayObject *array = (PyArrayObject *)object;
  if (!PyArray_Check(object) || PyArray_NDIM(array) != port->rank ||
      !PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO))
    return false;
  for (int axis = 0; axis < port->rank; axis++)
    if (PyArray_DIM(array, axis) != port->shape[axis]) return false;
  return PyArray_DESCR(array) == port->dtype ||
         PyArray_EquivTypes(PyArray_DESCR(array), port->dtype);
}

// The addresses of a tuple of all the inputs and outputs. Free them with PyMem_Free.
static char **addresses_of(PlanObject *self, PyObject *arrays) {
  const Plan *plan = &self->plan;
  bool fit = PyTuple_Check(arrays) && PyTuple_Size(arrays) == plan->external_count;
  char **addresses = PyMem_Calloc((size_t)plan->external_count, sizeof *addresses);
  if (!addresses) return PyErr_NoMemory(), NULL;
  for (Py_ssize_t i = 0; fit && i < plan->external_count; i++) {
    PyObject *array = PyTuple_GetItem(arrays, i);
    fit = fits_port(&self->ports[i], array) &&
          (i < plan->input_count || PyArray_ISWRITEABLE((PyArrayObject *)array));
    if (fit) addresses[i] = PyArray_DATA((PyArrayObject *)array);
  }
  if (fit) return addresses;
  PyMem_Free(addresses);
  return PyErr_SetString(PyExc_ValueError, "the arrays do not fit the plan"), NULL;
}

static PyObject *plan_run(PlanObject *self, PyObject *arguments) {
  PyObject *arrays, *stages = Py_None;
  long runs = 1;
  if (!PyArg_ParseTuple(arguments, "O|lO", &arrays, &runs, &stages)) return NULL;
  PyArray_Descr *doubles = PyArray_DescrFromType(NPY_DOUBLE);
  bool has_room =
      stages == Py_None || fits_port(&(Port){doubles, 1, {self->plan.stage_count}}, stages);
  Py_DECREF(doubles);
  if (!has_room) return PyErr_SetString(PyExc_ValueError, "give a double for each stage"), NULL;
  char **addresses = addresses_of(self, arrays);
  double seconds, *stage_seconds = stages == Py_None ? NULL : PyArray_DATA((PyArrayObject *)stages);
  bool ran = addresses && run_plan(self, addresses, runs, &seconds, stage_seconds);
  PyMem_Free(addresses);
  return ran ? PyFloat_FromDouble(seconds) : NULL;
}

static bool read_port(PyObject *description, Port *port, Region *region) {
  PyObject *shape;
  if (!PyArg_ParseTuple(description, "O!O!", &PyArrayDescr_Type, &port->dtype, &PyTuple_Type,
                        &shape))
    return false;
  port->rank = PyArray_IntpFromSequence(shape, port->shape, MAX_RANK);
  if (port->rank > MAX_RANK) PyErr_SetString(PyExc_ValueError, "the rank is too high");
  if (PyErr_Occurred()) return false;
  region->high = PyDataType_ELSIZE(port->dtype) * PyArray_MultiplyList(port->shape, port->rank);
  return true;
}

static bool read_constant(PyObject *object, Region *region) {
  if (!PyArray_Check(object))
    return PyErr_SetString(PyExc_TypeError, "a constant must be an array"), false;
  PyArrayObject *array = (PyArrayObject *)object;
  *region = (Region){PyArray_DATA(array), 0, PyArray_SIZE(array) ? PyArray_ITEMSIZE(array) : 0};
  for (int axis = 0; region->high && axis < PyArray_NDIM(array); axis++) {
    int64_t reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    *(reach < 0 ? &region->low : &region->high) += reach;
  }
  return true;
}

static bool fill_plan(PlanObject *self, PyObject *arguments) {
  Plan *plan = &self->plan;
  PyObject *constants, *ports;
  Py_ssize_t code_size;
  long long stages, inputs, arena, scratch;
  int isa, isa_count;
  const Isa *isas = xg_isas(&isa_count);
  if (!PyArg_ParseTuple(arguments, "iiy#LO!O!LLLO!p", &isa, &plan->threads, &plan->code, &code_size,
                        &stages, &PyTuple_Type, &constants, &PyTuple_Type, &ports, &inputs, &arena,
                        &scratch, workspace_type, &self->workspace, &self->brief))
    return false;
  self->arguments = Py_NewRef(arguments);
  plan->code_size = code_size, plan->stage_count = stages, plan->input_count = inputs;
  plan->arena_size = arena, plan->scratch_size = scratch;
  plan->constant_count = PyTuple_Size(constants), plan->external_count = PyTuple_Size(ports);
  Region *regions =
      PyMem_Calloc((size_t)(plan->constant_count + plan->external_count), sizeof *regions);
  plan->constants = regions;
  self->ports = PyMem_Calloc((size_t)plan->external_count, sizeof *self->ports);
  if (!regions || !self->ports) return PyErr_NoMemory(), false;
  for (Py_ssize_t i = 0; i < plan->constant_count; i++)
    if (!read_constant(PyTuple_GetItem(constants, i), regions++)) return false;
  plan->externals = regions;
  for (Py_ssize_t i = 0; i < plan->external_count; i++)
    if (!read_port(PyTuple_GetItem(ports, i), &self->ports[i], regions++)) return false;
  const char *problem =
      isa < 0 || isa >= isa_count ? "the instruction set is unknown" : xg_check_plan(plan);
  if (problem) return PyErr_Format(PyExc_ValueError, "bad plan: %s", problem), false;
  plan->isa = &isas[isa];
  return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && !fill_plan((PlanObject *)self, arguments)) Py_CLEAR(self);
  return self;
}

static void plan_dealloc(PlanObject *self) {
  PyMem_Free((void *)self->plan.constants);
  PyMem_Free(self->ports);
  Py_XDECREF(self->arguments);
  free_object((PyObject *)self);
}

typedef struct Bound {
  PyObject_HEAD
  PlanObject *plan;
  PyObject *arrays;
  char **addresses;
} Bound;

static PyObject *plan_bind(PlanObject *self, PyObject *arrays) {
  char **addresses = addresses_of(self, arrays);
  Bound *bound = addresses ? (Bound *)PyType_GenericAlloc(bound_type, 0) : NULL;
  if (!bound) return PyMem_Free(addresses), NULL;
  bound->plan = (PlanObject *)Py_NewRef((PyObject *)self);
  bound->arrays = Py_NewRef(arrays);
  bound->addresses = addresses;
  return (PyObject *)bound;
}

static PyMethodDef plan_methods[] = {{"run", (PyCFunction)plan_run, METH_VARARGS, NULL},
                                     {"bind", (PyCFunction)plan_bind, METH_O, NULL},
                                     {0}};
static PyMemberDef plan_members[] = {
    {"arguments", T_OBJECT, offsetof(PlanObject, arguments), READONLY, NULL}, {0}};
PyType_Spec plan_spec = {"xgraph._cpu.Plan", sizeof(PlanObject), 0, Py_TPFLAGS_DEFAULT,
                         (PyType_Slot[]){{Py_tp_new, plan_new},
                                         {Py_tp_dealloc, plan_dealloc},
                                         {Py_tp_methods, plan_methods},
                                         {Py_tp_members, plan_members},
                                         {0}}};

static PyObject *bound_call(Bound *self, PyObject *arguments, PyObject *keywords) {
  if (PyTuple_Size(arguments) || (keywords && PyDict_Size(keywords)))
    return PyErr_SetString(PyExc_TypeError, "a bound session takes no arguments"), NULL;
  return run_plan(self->plan, self->addresses, 1, NULL, NULL) ? Py_NewRef(Py_None) : NULL;
}

static void bound_dealloc(Bound *self) {
  PyMem_Free(self->addresses);
  Py_DECREF(self->arrays);
  Py_DECREF((PyObject *)self->plan);
  free_object((PyObject *)self);
}

PyType_Spec bound_spec = {
    "xgraph._cpu.Bound", sizeof(Bound), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_call, bound_call}, {Py_tp_dealloc, bound_dealloc}, {0}}};
