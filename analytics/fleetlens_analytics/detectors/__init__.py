"""The detectors. Each finds one kind of problem, and has one file or folder with one `Detector` declaration.

Read `detector` (what a declaration holds), `screens` (which runs are assessed first) and `registry` (how
declarations are found and applied). `reward_hacking` is the shortest detector. To add a detector, copy
`examples/sample_detector.py` into this folder and add its kind to `fleetlens_core/model/kinds.py`.
"""
