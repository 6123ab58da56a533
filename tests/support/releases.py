from handrail import LocalEngine


def deploy_workflows(engine, *workflows):
    """Make `workflows` the current definitions of their names, on either engine."""
    if isinstance(engine, LocalEngine):
        engine.workflows.update({workflow.name: workflow for workflow in workflows})
    else:
        engine.deploy(*workflows)
