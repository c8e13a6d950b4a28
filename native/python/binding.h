// The Python face of the runtime and the CPU.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL xg_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../runtime/flow.h"
#include "../runtime/workspace.h"

// The GIL guards the lists in these objects.
typedef struct WorkspaceObject {
  PyObject_HEAD
  Workspace workspace;
  _Atomic bool is_closed;
  _Atomic int64_t run_count;
} WorkspaceObject;

typedef struct ProgramObject {
  PyObject_HEAD
  Program program;
  PyArray_Descr **dtypes;
  WorkspaceObject *workspace;
  // The tuple that it was made from, which owns the bytes, the constants and the dtypes.
  PyObject *arguments;
  // Only a flow has these. The function gives a program, from a call's position and its sizes.
  PyObject *find_block;
  BlockSource blocks;
  // Only a state's layout has this: the device that the values live on.
  const Device *home;
} ProgramObject;

// The caller of one run of a flow. The list has the outputs that the run made, and None for others.
typedef struct PythonCaller {
  FlowCaller base;
  PyObject *outputs, *observer;
} PythonCaller;

void serve_blocks(ProgramObject *flow, PyObject *find_block);
// `observer` may be NULL. Returns false with an exception set.
bool start_caller(PythonCaller *caller, const ProgramObject *flow, PyObject *observer);

_Static_assert(sizeof(npy_intp) == sizeof(int64_t),
               "shapes pass between NumPy and programs as they are");

// An array for a port, over `data` or else in memory of its own.
static inline PyObject *new_array(const ProgramObject *self, int64_t port, const int64_t *shape,
                                  char *data) {
  Py_INCREF((PyObject *)self->dtypes[port]);
  return PyArray_NewFromDescr(&PyArray_Type, self->dtypes[port],
                              (int)self->program.ports[port].rank, (const npy_intp *)shape, NULL,
                              data, data ? NPY_ARRAY_CARRAY : 0, NULL);
}

static inline PyObject *new_output(const ProgramObject *self, const Instance *instance,
                                   int64_t port) {
  int64_t shape[MAX_RANK];
  xg_port_shape(instance, port, shape);
  return new_array(self, port, shape, NULL);
}

extern PyTypeObject *program_type, *workspace_type, *bound_type;
extern PyType_Spec program_spec, workspace_spec, bound_spec, caller_spec, resident_spec;

// Whether a kernel can use this object's memory as the port's, if its shape is right.
static inline bool suits_port(const ProgramObject *self, Py_ssize_t port, PyArrayObject *array) {
  return PyArray_NDIM(array) == self->program.ports[port].rank &&
         PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) &&
         (PyArray_DESCR(array) == self->dtypes[port] ||
          PyArray_EquivTypes(PyArray_DESCR(array), self->dtypes[port]));
}

// An instance for these sizes. Returns NULL if a guard fails, or else with an exception set.
Instance *take_instance(ProgramObject *self, const int64_t *sizes);

// The same from any of a tuple of programs. It starts with number `*recent`, and updates that.
Instance *pick_instance(PyObject *programs, Py_ssize_t *recent, const int64_t *sizes);

static inline ProgramObject *object_of(const Instance *instance) {
  return OWNER(instance->program, ProgramObject, program);
}

// Whether the arrays suit the program's first ports as they are. It notes their data and sizes.
bool read_inputs(const ProgramObject *self, PyObject *arrays, char **ports, int64_t *sizes);
// Arrays for the first `count` outputs, whose data it notes: one alone, or else a tuple.
PyObject *new_outputs(const ProgramObject *self, const Instance *instance, Py_ssize_t count,
                      char **ports);
// From a tuple with each of the program's sizes. Returns false with an exception set.
bool read_sizes(const ProgramObject *self, PyObject *given, int64_t *sizes);
PyObject *as_tuple(const int64_t *numbers, int64_t count);

// Raises xgraph.Error. Returns false.
bool fail(const char *format, ...);

// Runs once, or with `seconds` times that many runs. It lets go of the GIL unless that is brief.
// Returns false with an exception set.
bool run_instance(ProgramObject *self, Instance *instance, Run *run, long runs, double *seconds);

// Passes the exception that is set, and the arguments, to a method that may raise a better one.
void explain_failure(PyObject *object, const char *method, PyObject *arguments);

// Returns -1 with an exception set.
int watch_main_thread(void);

void free_object(PyObject *self);
