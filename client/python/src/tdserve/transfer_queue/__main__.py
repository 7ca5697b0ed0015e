"""Prints the folder that, on PYTHONPATH, makes `import transfer_queue` find this package."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).resolve().with_name("_alias"))
