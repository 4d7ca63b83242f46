import sys

from tftrt_py.cli.main import main

sys.exit(main())
