import sys

from trt_plugins.cli import main

sys.exit(main())
