# lightrocc-tiny, with the query analysis and separate scores for moving and static objects.
_base_ = ["./lightrocc-tiny_1xb1_nus-480x96.py"]
test_evaluator = [
    dict(type="InstanceMetric"),
    dict(type="QueryMetric"),
    dict(type="InstanceMotionMetric"),
]
