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

#include "../runtime/program.h"
#include "../runtime/workspace.h"

// The GIL guards the lists in these objects.
typedef struct WorkspaceObject {
  PyObject_HEAD
  Workspace workspace;
  bool is_closed;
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
} ProgramObject;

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

// Returns -1 with an exception set.
int watch_main_thread(void);

void free_object(PyObject *self);
