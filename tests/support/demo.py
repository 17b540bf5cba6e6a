from testkit.demo import send_history


def play_demo(fleet, seed):
    """Send the demo's history. Return each planted `world.Cause` with the trace ids of its runs."""
    return send_history(fleet.settings, fleet.store, fleet.simulation, seed)
