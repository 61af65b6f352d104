"""What the scripts share. Nothing here imports a script."""

import os
import sys

from common._moved import OldPaths

sys.meta_path.append(OldPaths())  # type: ignore[arg-type]

# Read before the slow imports, so that a launcher that dies during them is noticed too.
PARENT_PID = os.getppid()
