# This job looks up each event's product, and sums the prices by category.
steps:
  - read: {type: parquet, path: "${DATA}/products.parquet"}
    name: item
  - read: {type: parquet, path: "${DATA}/events.parquet"}
  - join: {with: item, on: product, rule: latest}
  - combine: {by: {category: item.category}, fields: {total: {sum: price}}}
  - write: {type: csv, path: "${OUT}/result.csv"}
