"""Sizes and file names that several packages must agree on. Stored files depend on all of them."""

TAPS = 4  # ViT blocks whose outputs form the feature pyramid

WAYPOINT_SECONDS = (1 / 3, 2 / 3, 1.0)  # how far ahead each predicted waypoint lies
# A tool's state is its pose, and its movement since each of these times ago.
PAST_SECONDS = (1 / 30, 2 / 30, 0.1, 0.2, 1 / 3, 2 / 3, 1.0, 2.0)
MOVEMENT = 7  # values in a movement: position (3), rotation vector (3), gripper (1)
POSE = 13  # values in a pose: position (3), rotation matrix (9), gripper (1)
TOOL_STATE = POSE + MOVEMENT * len(PAST_SECONDS)
STEP_CHANGE_CAP = 5.0  # minutes; a step that lasts longer is forecast to last this long
RISK_SECONDS = 60  # with labels of adverse events, the risk is that one starts within this time
MAX_OPERATION_SECONDS = 48 * 3600

# These files mark a prepared folder and a run folder. A search for videos skips such subfolders.
PREPARED_MARKER = "medosjepa-prepared.json"
RUN_MARKER = "medosjepa-run.json"
SCORES_FILE = "scores.json"  # of `finetune` and of `probe`
