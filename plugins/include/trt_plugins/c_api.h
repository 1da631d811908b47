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
enum {
  TRT_PLUGINS_INT,
  TRT_PLUGINS_INTS,
  TRT_PLUGINS_FLOAT,
  TRT_PLUGINS_STRING,
  TRT_PLUGINS_FLOATS
};
enum { TRT_PLUGINS_ROW_MAJOR, TRT_PLUGINS_CHANNELS_LAST };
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
/* A node at fixed types, sizes and layouts, with its kernel chosen. */
typedef struct TrtPluginsPlan TrtPluginsPlan;

typedef struct {
  const char* name;
  int32_t kind;
  int32_t length;   /* entries of INTS or FLOATS, or bytes of STRING */
  const void* data; /* int64_t, int64_t[length], float, char[length] or float[length] */
} TrtPluginsAttribute;

/* A tensor's type and shape. It is dense and row-major, unless a plan is given another layout. */
typedef struct {
  int32_t type; /* ONNX's: 1 float32, 6 int32, 7 int64, 10 float16, 11 float64, 16 bfloat16 */
  int32_t rank;
  int64_t sizes[TRT_PLUGINS_MAX_RANK];
} TrtPluginsTensor;

/* How a tensor with the sizes [N, C, spatial...] lies in memory. */
typedef struct {
  int32_t order; /* TRT_PLUGINS_ROW_MAJOR or TRT_PLUGINS_CHANNELS_LAST */
  /* 1, or for a channels-last feature map, the multiple that its pixels' channels are padded to.
   * An output's padding is set to zero. */
  int32_t channel_multiple;
} TrtPluginsLayout;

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

/* The lowest plugin_version that can run the node with this many inputs. */
int trt_plugins_lowest_version(const TrtPluginsNode* node, int32_t input_count, int32_t* version);

/* Checks the inputs and describes the outputs, for which there must be room for
 * TRT_PLUGINS_MAX_OUTPUTS. `formula` may be null if every size is known. */
int trt_plugins_infer(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                      int32_t input_count, TrtPluginsTensor* outputs, int32_t* output_count,
                      TrtPluginsFormula* formula);

/* Enough workspace for a row-major CUDA run on any GPU. CPU runs need none. */
int trt_plugins_workspace_size(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                               int32_t input_count, size_t* bytes);

/* `tensors` and `buffers` list the inputs, then the outputs. A CUDA run only enqueues work. */
int trt_plugins_run(const TrtPluginsNode* node, const TrtPluginsTensor* tensors,
                    int32_t input_count, int32_t output_count, void* const* buffers,
                    const TrtPluginsLaunch* launch);

/* A plan checks a call and chooses its kernel once, for many runs. `tensors` and `layouts` list the
 * inputs, then the outputs; `layouts` may be null for row-major. All feature maps must share one
 * layout. A CUDA plan is for the current device. `kernel` may be null for the fastest that applies.
 * `workspace_bytes` gets what a run needs. The node must outlive the plan. */
int trt_plugins_create_plan(const TrtPluginsNode* node, const TrtPluginsTensor* tensors,
                            const TrtPluginsLayout* layouts, int32_t input_count,
                            int32_t output_count, int32_t device, const char* kernel,
                            TrtPluginsPlan** plan, size_t* workspace_bytes);
void trt_plugins_destroy_plan(TrtPluginsPlan* plan);
/* The kernel that the plan takes on buffers aligned to 16 bytes. */
const char* trt_plugins_plan_kernel(const TrtPluginsPlan* plan);
/* The workspace that this kernel needs. It may be less than trt_plugins_create_plan gave, and is
 * still enough on other buffers, where a slower kernel may then run. */
size_t trt_plugins_plan_aligned_workspace(const TrtPluginsPlan* plan);
/* As trt_plugins_run. The launch's `device` and `kernel` are not read. */
int trt_plugins_run_plan(const TrtPluginsPlan* plan, void* const* buffers,
                         const TrtPluginsLaunch* launch);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
