/* For C and C++ programs that use TensorRT. */
#ifndef TRT_PLUGINS_TENSORRT_H
#define TRT_PLUGINS_TENSORRT_H

#ifdef __cplusplus
extern "C" {
#endif

/* Adds every plugin to the global registry of the TensorRT (10 or 11, full or lean) that is loaded.
 * Call it before parsing a model or deserializing an engine. It may be called again, from any
 * thread. Returns 0 on success; otherwise it prints why on stderr. */
__attribute__((visibility("default"))) int trt_plugins_init_tensorrt(void);

#ifdef __cplusplus
}
#endif

#endif
