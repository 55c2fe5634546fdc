# Adds the query analysis to the scores. Test it with a checkpoint of lightrocc.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
test_evaluator = [dict(type="InstanceMetric"), dict(type="QueryMetric")]
