// xgraph._vulkan: the runtime's functions over opaque handles. See xgraph/_vulkan.pyi.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "executor.h"
#include "xv.h"

typedef enum { DEVICE, BUFFER, TEXTURE, CACHE, PIPELINE, WORKSPACE } kind;

typedef struct {
  PyObject_HEAD
  void *object;
  kind kind;
} Handle;

static PyObject *error_type, *handle_type;

#define WITHOUT_GIL(statement)                                                                     \
  Py_BEGIN_ALLOW_THREADS                                                                           \
  statement;                                                                                       \
  Py_END_ALLOW_THREADS

static PyObject *fail(void) { return PyErr_Format(error_type, "%s", xv_error()); }

static PyObject *none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : fail(); }

static PyObject *wrap(void *object, kind kind) {
  if (!object) return fail();
  Handle *handle = PyObject_New(Handle, (PyTypeObject *)handle_type);
  if (handle)
    handle->object = object, handle->kind = kind;
  else
    xv_release(object);
  return (PyObject *)handle;
}

static int unwrap(PyObject *given, kind kind, void **object) {
  if (Py_TYPE(given) == (PyTypeObject *)handle_type && ((Handle *)given)->kind == kind)
    return *object = ((Handle *)given)->object, 1;
  PyErr_SetString(PyExc_TypeError, "not a Vulkan handle of the right kind");
  return 0;
}

static int as_device(PyObject *given, void *out) { return unwrap(given, DEVICE, out); }
static int as_buffer(PyObject *given, void *out) { return unwrap(given, BUFFER, out); }
static int as_cache(PyObject *given, void *out) { return unwrap(given, CACHE, out); }
static int as_workspace(PyObject *given, void *out) { return unwrap(given, WORKSPACE, out); }

static void handle_dealloc(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  xv_release(((Handle *)self)->object);
  PyObject_Free(self);
  Py_DECREF(type);
}

static PyObject *handle_int(PyObject *self) {
  Handle *handle = (Handle *)self;
  return PyLong_FromUnsignedLongLong(handle->kind == BUFFER ? xv_buffer_address(handle->object)
                                                            : (uintptr_t)handle->object);
}

static int handle_buffer(PyObject *self, Py_buffer *view, int flags) {
  void *buffer, *mapped;
  uint64_t size;
  if (!as_buffer(self, &buffer)) return -1;
  if (!(mapped = xv_buffer_mapped(buffer, &size)))
    return PyErr_SetString(PyExc_BufferError, "the buffer is not in host memory"), -1;
  return PyBuffer_FillInfo(view, self, mapped, (Py_ssize_t)size, 0, flags);
}

static PyObject *devices(PyObject *Py_UNUSED(module), PyObject *args) {
  int validate;
  if (!PyArg_ParseTuple(args, "p", &validate)) return NULL;
  xv_device_info infos[XV_MAX_DEVICES];
  uint32_t count;
  bool listed;
  WITHOUT_GIL(listed = xv_list_devices(validate, infos, &count))
  PyObject *list = listed ? PyList_New(count) : fail();
  for (uint32_t i = 0; list && i < count; i++) {
    const xv_device_info *info = &infos[i];
#define FORMAT(name) "sK"
#define ITEM(name) , #name, (unsigned long long)info->name
    PyObject *item =
        Py_BuildValue("{ss ss sz sy# sd" XV_DEVICE_NUMBERS(FORMAT) "}", "name", info->name,
                      "driver", info->driver, "missing", info->missing, "cache_uuid",
                      info->cache_uuid, (Py_ssize_t)sizeof info->cache_uuid, "tick_seconds",
                      info->tick_seconds XV_DEVICE_NUMBERS(ITEM));
    if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
  }
  return list;
}

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *args) {
  unsigned index;
  void *device;
  if (!PyArg_ParseTuple(args, "I", &index)) return NULL;
  WITHOUT_GIL(device = xv_device_open(index))
  return wrap(device, DEVICE);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *given) {
  void *device;
  return as_device(given, &device) ? none_if(xv_device_usable(device)) : NULL;
}

static PyObject *usage(PyObject *Py_UNUSED(module), PyObject *given) {
  void *device;
  uint64_t count, bytes;
  if (!as_device(given, &device)) return NULL;
  xv_device_usage(device, &count, &bytes);
  return Py_BuildValue("KK", (unsigned long long)count, (unsigned long long)bytes);
}

static PyObject *buffer(PyObject *Py_UNUSED(module), PyObject *args) {
  void *device, *made;
  long long size, limit;
  int host;
  if (!PyArg_ParseTuple(args, "O&LpL", as_device, &device, &size, &host, &limit)) return NULL;
  if (size > limit) return none_if(xv_fail_too_large(device, size, limit));
  WITHOUT_GIL(made = xv_buffer_create(device, (uint64_t)size, host))
  return wrap(made, BUFFER);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args) {
  void *to, *from;
  unsigned long long to_offset, from_offset, size;
  bool done;
  if (!PyArg_ParseTuple(args, "O&KO&KK", as_buffer, &to, &to_offset, as_buffer, &from, &from_offset,
                        &size))
    return NULL;
  WITHOUT_GIL(done = xv_buffer_copy(to, to_offset, from, from_offset, size))
  return none_if(done);
}

static PyObject *texture(PyObject *Py_UNUSED(module), PyObject *args) {
  void *device, *made;
  int format;
  uint32_t extent[3];
  if (!PyArg_ParseTuple(args, "O&i(III)", as_device, &device, &format, extent, extent + 1,
                        extent + 2))
    return NULL;
  WITHOUT_GIL(made = xv_texture_create(device, format, extent))
  return wrap(made, TEXTURE);
}

static PyObject *cache(PyObject *Py_UNUSED(module), PyObject *args) {
  void *device, *made;
  const char *data;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "O&y#", as_device, &device, &data, &size)) return NULL;
  WITHOUT_GIL(made = xv_cache_create(device, data, (size_t)size))
  return wrap(made, CACHE);
}

static PyObject *cache_data(PyObject *Py_UNUSED(module), PyObject *given) {
  void *cache, *data;
  size_t size;
  if (!as_cache(given, &cache)) return NULL;
  WITHOUT_GIL(data = xv_cache_data(cache, &size))
  PyObject *bytes = data ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : fail();
  free(data);
  return bytes;
}

static PyObject *pipeline(PyObject *Py_UNUSED(module), PyObject *args) {
  void *cache, *made;
  const void *spirv;
  Py_ssize_t size;
  int whole_subgroups;
  if (!PyArg_ParseTuple(args, "O&y#p", as_cache, &cache, &spirv, &size, &whole_subgroups))
    return NULL;
  WITHOUT_GIL(made = xv_pipeline_create(cache, spirv, (size_t)size, whole_subgroups))
  return wrap(made, PIPELINE);
}

static PyObject *workspace(PyObject *Py_UNUSED(module), PyObject *args) {
  void *device;
  long long max_groups, max_buffer_bytes;
  if (!PyArg_ParseTuple(args, "O&LL", as_device, &device, &max_groups, &max_buffer_bytes))
    return NULL;
  return wrap(xv_workspace_create(device, max_groups, max_buffer_bytes), WORKSPACE);
}

static PyObject *executor(PyObject *Py_UNUSED(module), PyObject *given) {
  void *workspace;
  if (!as_workspace(given, &workspace)) return NULL;
  PyObject *capsule = PyCapsule_New((void *)&xv_executor, "xgraph.device", NULL);
  if (capsule && PyCapsule_SetContext(capsule, workspace)) Py_CLEAR(capsule);
  return capsule;
}

static PyObject *apply(void (*function)(xv_workspace *), PyObject *given) {
  void *workspace;
  if (!as_workspace(given, &workspace)) return NULL;
  WITHOUT_GIL(function(workspace))
  Py_RETURN_NONE;
}

static PyObject *reserve(PyObject *Py_UNUSED(module), PyObject *given) {
  return apply(xv_workspace_reserve, given);
}

static PyObject *close_workspace(PyObject *Py_UNUSED(module), PyObject *given) {
  return apply(xv_workspace_close, given);
}

static PyObject *copy_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
  Py_buffer to, from;
  if (!PyArg_ParseTuple(args, "w*y*", &to, &from)) return NULL;
  WITHOUT_GIL(xv_copy_bytes(to.buf, from.buf, to.len < from.len ? to.len : from.len))
  PyBuffer_Release(&to);
  PyBuffer_Release(&from);
  Py_RETURN_NONE;
}

static PyObject *submissions(PyObject *Py_UNUSED(module), PyObject *given) {
  void *device;
  return as_device(given, &device) ? PyLong_FromUnsignedLongLong(xv_device_submissions(device))
                                   : NULL;
}

static PyMethodDef functions[] = {
    {"devices", devices, METH_VARARGS, NULL},
    {"open_device", open_device, METH_VARARGS, NULL},
    {"check", check, METH_O, NULL},
    {"usage", usage, METH_O, NULL},
    {"buffer", buffer, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"texture", texture, METH_VARARGS, NULL},
    {"cache", cache, METH_VARARGS, NULL},
    {"cache_data", cache_data, METH_O, NULL},
    {"pipeline", pipeline, METH_VARARGS, NULL},
    {"workspace", workspace, METH_VARARGS, NULL},
    {"executor", executor, METH_O, NULL},
    {"reserve", reserve, METH_O, NULL},
    {"close", close_workspace, METH_O, NULL},
    {"copy_bytes", copy_bytes, METH_VARARGS, NULL},
    {"submissions", submissions, METH_O, NULL},
    {0},
};

static PyType_Slot handle_slots[] = {{Py_tp_dealloc, handle_dealloc},
                                     {Py_nb_int, handle_int},
                                     {Py_bf_getbuffer, handle_buffer},
                                     {0}};

static PyType_Spec handle_spec = {"xgraph._vulkan.Handle", sizeof(Handle), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                  handle_slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "xgraph._vulkan", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__vulkan(void) {
  PyObject *errors = PyImport_ImportModule("xgraph.errors");
  error_type = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
  Py_XDECREF(errors);
  handle_type = error_type ? PyType_FromSpec(&handle_spec) : NULL;
  PyObject *module = handle_type ? PyModule_Create(&definition) : NULL;
#define ADD_NUMBER(name) PyModule_AddIntConstant(module, #name, name)
  if (!module || PyModule_AddObjectRef(module, "Handle", handle_type) ||
      PyModule_AddStringConstant(module, "RECORDS", VULKAN_RECORDS(RECORD_LINE)) ||
      ADD_NUMBER(PUSH_WORDS) || ADD_NUMBER(PIPELINE_SIZE) || ADD_NUMBER(TEXTURE_SIZE) ||
      ADD_NUMBER(STATUS_BUFFER) || ADD_NUMBER(MAX_STATUS_WORDS) || ADD_NUMBER(NAME_BYTES) ||
      ADD_NUMBER(NO_CONSTANT) || ADD_NUMBER(BUFFER_ALIGNMENT) || ADD_NUMBER(TRANSFER_THREADS))
    Py_CLEAR(module);
  return module;
}
