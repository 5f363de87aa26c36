# Wikipedia articles.
defaults: [auto, _self_]
path: Salesforce/wikitext
name: wikitext-2-raw-v1
column: text
