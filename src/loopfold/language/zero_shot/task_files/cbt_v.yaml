include: _cbt_yaml
task: cbt_v
dataset_name: V
