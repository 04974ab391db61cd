include: _cbt_yaml
task: cbt_p
dataset_name: P
