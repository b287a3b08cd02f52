//! Finds the keys in `config.json` that are slips for ones that the driver reads. Like ceph-csi, it skips unknown keys.

use serde_json::Value;

use super::clusters::json_items;

const OF_ENTRY: [&str; 8] = [
    "clusterID",
    "monitors",
    "fsid",
    "radosNamespace",
    "credentialsPools",
    "readAffinity",
    "replicationDestination",
    "rbd",
];
const OF_RBD: [&str; 4] =
    ["radosNamespace", "netNamespaceFilePath", "controllerPublishSecretRef", "nodePublishSecretRef"];
const OF_AFFINITY: [&str; 2] = ["enabled", "crushLocationLabels"];

/// One message for each.
pub fn misspelt_keys(text: &str) -> Vec<String> {
    let mut slips = Vec::new();
    for (index, entry) in json_items(text).into_iter().flatten().enumerate() {
        let Ok(entry) = &entry else { continue };
        for (object, known) in
            [(entry, &OF_ENTRY[..]), (&entry["rbd"], &OF_RBD), (&entry["readAffinity"], &OF_AFFINITY)]
        {
            let say =
                |(key, meant)| format!("entry {} has the key {key:?}, which has no effect; write {meant:?}", index + 1);
            slips.extend(slips_in(object, known).map(say));
        }
    }
    slips
}

fn slips_in<'a>(object: &'a Value, known: &'a [&'a str]) -> impl Iterator<Item = (&'a String, &'a str)> {
    object.as_object().into_iter().flatten().filter_map(|(key, _)| {
        let distance =
            |known: &str| strsim::osa_distance(&key.trim().to_ascii_lowercase(), &known.to_ascii_lowercase());
        let meant = known.iter().copied().min_by_key(|known| distance(known))?;
        (1..=if meant.len() > 5 { 2 } else { 1 }).contains(&distance(meant)).then_some((key, meant))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_told_from_the_keys_of_other_drivers() {
        let right = r#"[{"CLUSTERID": "a", "cephFS": {}, "nfs": {}, "namespace": "x", "rbd": {"mirrorDaemonCount": 1}}, null, 3]"#;
        assert_eq!(misspelt_keys(right), [""; 0]);
        let slips = misspelt_keys(r#"[{}, {"monitor": [], "rdb": {}, "rbd": {"radosNamespce": "x"}}]"#);
        assert_eq!(slips.len(), 3);
        assert_eq!(slips[2], r#"entry 2 has the key "radosNamespce", which has no effect; write "radosNamespace""#);
    }
}
