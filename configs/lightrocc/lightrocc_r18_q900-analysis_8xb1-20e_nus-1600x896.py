# The query analysis of a checkpoint of lightrocc-q900.
_base_ = ["./lightrocc_r18_analysis_8xb1-20e_nus-1600x896.py"]
model = dict(decoder=dict(queries=900))
