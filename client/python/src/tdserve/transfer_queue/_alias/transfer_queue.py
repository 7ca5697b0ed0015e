"""With this folder on PYTHONPATH, `import transfer_queue` gives `tdserve.transfer_queue`."""

import sys

import tdserve.transfer_queue

sys.modules[__name__] = tdserve.transfer_queue
