name: custom
factory: ??? # the dotted path of function(model, **args), or of an optimizer's class
args: {}
lr: 1.0 # it stays 1, since each parameter group has its own rate
