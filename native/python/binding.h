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
  // Instances that no run is using, the latest first.
  Instance *spare;
  PyArray_Descr **dtypes;
  WorkspaceObject *workspace;
  // The tuple that it was made from, which owns the bytes, the constants and the dtypes.
  PyObject *arguments;
  // Only a flow has these. The function gives a program, from a call's position and its sizes.
  PyObject *find_block;
  BlockSource blocks;
} ProgramObject;

// The caller of one run of a flow. The list has the outputs that the run made, and None for others.
typedef struct PythonCaller {
  FlowCaller base;
  PyObject *outputs, *observer;
} PythonCaller;

void serve_blocks(ProgramObject *flow, PyObject *find_block);
// `observer` may be NULL. Returns false with an exception set.
bool start_caller(PythonCaller *caller, const ProgramObject *flow, PyObject *observer);

// An array for a port, with the instance's sizes.
static inline PyObject *new_output(const ProgramObject *self, const Instance *instance,
                                   int64_t index) {
  const Port *port = &self->program.ports[index];
  npy_intp shape[MAX_RANK];
  for (int axis = 0; axis < port->rank; axis++)
    shape[axis] = instance->registers[xg_dim_register(port, axis)];
  Py_INCREF((PyObject *)self->dtypes[index]);
  return PyArray_NewFromDescr(&PyArray_Type, self->dtypes[index], (int)port->rank, shape, NULL,
                              NULL, 0, NULL);
}

extern PyTypeObject *program_type, *workspace_type, *bound_type;
extern PyType_Spec program_spec, workspace_spec, bound_spec, caller_spec;

// Whether a kernel can use this object's memory as the port's, if its shape is right.
static inline bool suits_port(const ProgramObject *self, Py_ssize_t port, PyArrayObject *array) {
  return PyArray_NDIM(array) == self->program.ports[port].rank &&
         PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) &&
         (PyArray_DESCR(array) == self->dtypes[port] ||
          PyArray_EquivTypes(PyArray_DESCR(array), self->dtypes[port]));
}

// An instance for these sizes. Returns NULL if a guard fails, or else with an exception set.
Instance *take_instance(ProgramObject *self, const int64_t *sizes);

static inline void return_instance(ProgramObject *self, Instance *instance) {
  instance->next = self->spare;
  self->spare = instance;
}

// Runs once, or with `seconds` times that many runs. It lets go of the GIL unless that is brief.
// Returns false with an exception set.
bool run_instance(ProgramObject *self, Instance *instance, Run *run, long runs, double *seconds);

// Passes the exception that is set, and the arguments, to a method that may raise a better one.
void explain_failure(PyObject *object, const char *method, PyObject *arguments);

// Returns -1 with an exception set.
int watch_main_thread(void);

void free_object(PyObject *self);
