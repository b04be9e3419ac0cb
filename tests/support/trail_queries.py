"""Reading a run's trail and a deployment's totals through its operator client."""


def list_event_steps(deployment, run, *types):
    """The run's event steps of these types, or all its event steps."""
    steps = [step for step in deployment.client.steps(run) if step.kind == "event"]
    return [step for step in steps if not types or step.content["type"] in types]


def list_events(deployment, run, *types):
    """The content of the run's events of these types, or of all its events."""
    return [step.content for step in list_event_steps(deployment, run, *types)]


def list_observations(deployment, run):
    return [step for step in deployment.client.steps(run) if step.kind == "observation"]


def count_states(deployment, **filter):
    return {group.state: group.count for group in deployment.client.summary(**filter)}


def get_pause_causes(deployment):
    """By the name of each paused agent."""
    agents = deployment.client.status().agents
    return {agent.name: [pause.cause for pause in agent.pauses] for agent in agents if agent.pauses}
