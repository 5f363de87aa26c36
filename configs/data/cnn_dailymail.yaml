# News articles.
defaults: [auto, _self_]
path: abisee/cnn_dailymail
name: 3.0.0
column: article
