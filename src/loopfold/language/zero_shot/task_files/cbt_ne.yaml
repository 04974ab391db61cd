include: _cbt_yaml
task: cbt_ne
dataset_name: NE
