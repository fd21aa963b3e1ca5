"""`python -m jaxsvm`."""

from jaxsvm.cli.main import console

if __name__ == "__main__":
    console()
