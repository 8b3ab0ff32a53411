# Earthquakes for each seismic network and six hours, from the US Geological Survey's GeoJSON with one feature a line.
steps:
  - read:
      type: jsonl
      path: ${INPUT}
      event_time: timestamp_ms(properties.time)
  - filter: properties.type == "earthquake"
  - window: {fixed: {size: 6h}}
  - combine:
      by: [properties.net]
      fields:
        quakes: count
        deep: {count: "geometry.coordinates[2] >= 70"}
        felt: {sum: properties.felt}
        max_sig: {max: properties.sig}
  - write: {type: csv, path: "-"}
