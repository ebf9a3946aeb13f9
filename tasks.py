from invoke import task

from ci_toolkit.invoke import collection

ns = collection()


@task
def lint(context):
    """Check style, types and layers."""
    context.run("nox -s lint")


@task
def tests(context):
    """Run the toolkit's own tests."""
    context.run("nox -s tests")
