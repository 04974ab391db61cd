include: _cbt_yaml
task: cbt_cn
dataset_name: CN
