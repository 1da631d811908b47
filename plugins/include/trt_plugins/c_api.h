/* The C API of libtrt_plugins.so. A function that returns int gives 0 on success; otherwise
 * trt_plugins_last_error() says why. All are safe to call from any thread. */
#ifndef TRT_PLUGINS_C_API_H
#define TRT_PLUGINS_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

enum { TRT_PLUGINS_MAX_RANK = 8, TRT_PLUGINS_MAX_OUTPUTS = 4, TRT_PLUGINS_MAX_STEPS = 256 };
enum { TRT_PLUGINS_DEVICE_CPU, TRT_PLUGINS_DEVICE_CUDA };
enum { TRT_PLUGINS_INT, TRT_PLUGINS_INTS, TRT_PLUGINS_FLOAT, TRT_PLUGINS_STRING };
enum {
  TRT_PLUGINS_ADD,
  TRT_PLUGINS_SUBTRACT,
  TRT_PLUGINS_MULTIPLY,
  TRT_PLUGINS_FLOOR_DIVIDE,
  TRT_PLUGINS_MIN,
  TRT_PLUGINS_MAX
};

/* An op with its attributes. */
typedef struct TrtPluginsNode TrtPluginsNode;

typedef struct {
  const char* name;
  int32_t kind;
  int32_t length;   /* entries of INTS, or bytes of STRING */
  const void* data; /* int64_t, int64_t[length], float or char[length] */
} TrtPluginsAttribute;

/* A dense row-major tensor's type and shape. */
typedef struct {
  int32_t type; /* ONNX's number: 1 float32, 7 int64, 10 float16, 11 float64, 16 bfloat16 */
  int32_t rank;
  int64_t sizes[TRT_PLUGINS_MAX_RANK];
} TrtPluginsTensor;

/* How unknown output sizes follow from unknown input sizes. A negative size or operand s is the
 * symbol number -1 - s. The inputs use the first `unknowns` symbols; each step defines the next. */
typedef struct {
  int32_t unknowns; /* set by the caller */
  int32_t step_count;
  struct {
    int64_t operation, left, right;
  } steps[TRT_PLUGINS_MAX_STEPS];
} TrtPluginsFormula;

typedef struct {
  int32_t device;
  int32_t threads; /* CPU threads, the caller's included */
  void* stream;    /* a cudaStream_t of the current device */
  void* workspace; /* device memory, aligned to 16 bytes */
  size_t workspace_bytes;
  const char* kernel; /* null for the fastest that applies */
} TrtPluginsLaunch;

/* The calling thread's last error. */
const char* trt_plugins_last_error(void);
/* The kernel that the calling thread's last run took; empty if there was nothing to compute. */
const char* trt_plugins_last_kernel(void);
/* The op table as JSON: attributes, inputs, outputs and kernels. */
const char* trt_plugins_describe(void);

int trt_plugins_create(const char* op, const TrtPluginsAttribute* attributes,
                       int32_t attribute_count, TrtPluginsNode** node);
void trt_plugins_destroy(TrtPluginsNode* node);

/* Checks the inputs and describes the outputs, for which there must be room for
 * TRT_PLUGINS_MAX_OUTPUTS. `formula` may be null if every size is known. */
int trt_plugins_infer(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                      int32_t input_count, TrtPluginsTensor* outputs, int32_t* output_count,
                      TrtPluginsFormula* formula);

/* The workspace that a CUDA run needs. CPU runs need none. */
int trt_plugins_workspace_size(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                               int32_t input_count, size_t* bytes);

/* `tensors` and `buffers` list the inputs, then the outputs. A CUDA run only enqueues work. */
int trt_plugins_run(const TrtPluginsNode* node, const TrtPluginsTensor* tensors,
                    int32_t input_count, int32_t output_count, void* const* buffers,
                    const TrtPluginsLaunch* launch);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
