// The base class of Session. A call like the last one goes straight to its plan.
#include "binding.h"

#include <structmember.h>

typedef struct Caller {
  PyObject_HEAD
  PyObject *recent;
} Caller;

static bool repeats(PlanObject *plan, PyObject *arguments, char **addresses) {
  if (plan->plan.external_count > FEW_ARRAYS || PyTuple_Size(arguments) != plan->plan.input_count)
    return false;
  for (Py_ssize_t i = 0; i < plan->plan.input_count; i++) {
    PyObject *array = PyTuple_GetItem(arguments, i);
    if (!PyArray_CheckExact(array) || !fits_port(&plan->ports[i], array)) return false;
    addresses[i] = PyArray_DATA((PyArrayObject *)array);
  }
  return true;
}

static PyObject *new_output(const Port *port, char **address) {
  Py_INCREF((PyObject *)port->dtype);
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, port->dtype, port->rank, port->shape, NULL,
                                         NULL, 0, NULL);
  if (array) *address = PyArray_DATA((PyArrayObject *)array);
  return array;
}

static PyObject *new_outputs(PlanObject *plan, char **addresses) {
  Py_ssize_t first = plan->plan.input_count, count = plan->plan.external_count - first;
  if (count == 1) return new_output(&plan->ports[first], &addresses[first]);
  PyObject *outputs = PyTuple_New(count);
  for (Py_ssize_t i = 0; outputs && i < count; i++) {
    PyObject *array = new_output(&plan->ports[first + i], &addresses[first + i]);
    if (!array || PyTuple_SetItem(outputs, i, array)) Py_CLEAR(outputs);
  }
  return outputs;
}

static PyObject *caller_call(Caller *self, PyObject *arguments, PyObject *keywords) {
  char *addresses[FEW_ARRAYS];
  PlanObject *plan = (PlanObject *)self->recent;
  if (keywords || !plan || Py_TYPE(self->recent) != plan_type ||
      !repeats(plan, arguments, addresses)) {
    PyObject *method = PyObject_GetAttrString((PyObject *)self, "_call");
    PyObject *result = method ? PyObject_Call(method, arguments, keywords) : NULL;
    Py_XDECREF(method);
    return result;
  }
  // Another thread may replace the recent plan while this one runs.
  Py_INCREF((PyObject *)plan);
  PyObject *outputs = new_outputs(plan, addresses);
  if (outputs && !run_plan(plan, addresses, 1, NULL, NULL)) Py_CLEAR(outputs);
  Py_DECREF((PyObject *)plan);
  return outputs;
}

static void caller_dealloc(Caller *self) {
  Py_XDECREF(self->recent);
  free_object((PyObject *)self);
}

static PyMemberDef caller_members[] = {{"_recent", T_OBJECT, offsetof(Caller, recent), 0, NULL},
                                       {0}};
PyType_Spec caller_spec = {"xgraph._cpu.Caller", sizeof(Caller), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           (PyType_Slot[]){{Py_tp_call, caller_call},
                                           {Py_tp_dealloc, caller_dealloc},
                                           {Py_tp_members, caller_members},
                                           {0}}};
