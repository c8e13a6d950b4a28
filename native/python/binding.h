// The Python face of the CPU library.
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

#include "../cpu/executor.h"

enum { MAX_RANK = 8, FEW_ARRAYS = 16 };

typedef struct Port {
  PyArray_Descr *dtype;
  int rank;
  npy_intp shape[MAX_RANK];
} Port;

// Memory for runs, which the plans of one session share. The GIL guards it.
typedef struct Workspace {
  PyObject_HEAD
  struct Block *spare;
} Workspace;

typedef struct PlanObject {
  PyObject_HEAD
  Plan plan;
  Port *ports;
  // Whether a run is so short that letting go of the GIL would be a large part of it.
  int brief;
  Workspace *workspace;
  // The tuple that it was made from, which owns the code, the constants and the ports' dtypes.
  PyObject *arguments;
} PlanObject;

extern PyTypeObject *plan_type, *workspace_type, *bound_type;
extern PyType_Spec plan_spec, workspace_spec, bound_spec, caller_spec;

// Whether a kernel can use this object's memory as the port's.
bool fits_port(const Port *port, PyObject *object);

// Runs `runs` times, without the GIL unless that is brief. Returns false with an exception set.
bool run_plan(PlanObject *self, char *const *externals, long runs, double *seconds,
              double *stage_seconds);

void free_object(PyObject *self);
