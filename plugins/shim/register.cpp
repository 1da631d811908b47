// libtrt_plugins_register.so, for hosts that open a file and expect it to register itself.
#include "trt_plugins/tensorrt.h"

[[gnu::constructor]] static void register_when_opened() { trt_plugins_init_tensorrt(); }
