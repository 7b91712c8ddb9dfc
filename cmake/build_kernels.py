"""Runs dlops.codegen.fatbin before the package can be imported: its library is not built yet."""

import importlib
import sys
import types
from pathlib import Path

package = types.ModuleType("dlops")
package.__path__ = [str(Path(__file__).resolve().parent.parent / "dlops")]
sys.modules["dlops"] = package
importlib.import_module("dlops.codegen.fatbin").main()
