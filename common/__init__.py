"""What the scripts share. Nothing here imports a script."""

import os

# Read before the slow imports, so that a launcher that dies during them is noticed too.
PARENT_PID = os.getppid()
