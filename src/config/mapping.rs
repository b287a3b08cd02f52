//! ceph-csi's `cluster-mapping.json`: what the clusterIDs and pools of one site are at another.
//!
//! The key `lostClusterIDs` is this driver's own, and ceph-csi ignores it.

use std::collections::BTreeMap;
use std::path::Path;

use super::clusters::{Object, json_items};
use super::text;
use crate::error::{Kind, Result, error};
use crate::id::{ClusterId, PoolNumber};

pub const FILE_NAME: &str = "cluster-mapping.json";

type Pairs = BTreeMap<String, String>;

/// A cluster that another is mapped to, with the pools that correspond.
#[derive(Debug, PartialEq)]
pub struct Peer {
    pub cluster: ClusterId,
    /// Each pair stands in both orders.
    pub pools: Vec<(PoolNumber, PoolNumber)>,
}

pub fn peers_of(cluster: &ClusterId, path: &Path) -> Result<Vec<Peer>> {
    read(path, |text| parse(cluster, text))
}

/// The clusters that the admin has declared lost or retired, with all volumes that were only there.
pub fn lost_clusters(path: &Path) -> Result<Vec<ClusterId>> {
    read(path, parse_lost)
}

/// A file that cannot be read is an error, since without it a volume would seem to be gone.
fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let text = text::read(path).map_err(|cause| error!(Invalid, "{cause}"));
    text.and_then(|text| parse(&text.unwrap_or_default()))
        .map_err(|fault| fault.with_kind(Kind::Unavailable).about(path.display()))
}

pub(super) fn parse_lost(text: &str) -> Result<Vec<ClusterId>> {
    let mut lost = Vec::new();
    for item in json_items(text)? {
        let item = item?;
        if item.is_null() {
            continue;
        }
        let names: Vec<String> = Object::new(&item)?.field("lostClusterIDs")?.unwrap_or_default();
        for name in names {
            lost.push(ClusterId::new(text::trim(&name))?);
        }
    }
    Ok(lost)
}

pub(super) fn parse(cluster: &ClusterId, text: &str) -> Result<Vec<Peer>> {
    let number = |text: &str| {
        text::trim(text).parse().map(PoolNumber).map_err(|_| error!(Invalid, "{text:?} is not a pool number"))
    };
    let mut peers = Vec::new();
    for item in json_items(text)?.filter(|item| !matches!(item, Ok(serde_json::Value::Null))) {
        let item = item?;
        let object = Object::new(&item)?;
        let clusters: Pairs = object.field("clusterIDMapping")?.unwrap_or_default();
        let pools: Vec<Pairs> = object.field("RBDPoolIDMapping")?.unwrap_or_default();
        for (_, peer) in both_ways(&clusters).filter(|(one, _)| text::trim(one) == cluster.as_str()) {
            let pools = pools.iter().flat_map(both_ways).map(|(one, other)| Ok((number(one)?, number(other)?)));
            peers.push(Peer { cluster: ClusterId::new(text::trim(peer))?, pools: pools.collect::<Result<_>>()? });
        }
    }
    Ok(peers)
}

fn both_ways(pairs: &Pairs) -> impl Iterator<Item = (&String, &String)> {
    pairs.iter().flat_map(|(one, other)| [(one, other), (other, one)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(text: &str) -> ClusterId {
        ClusterId::new(text).unwrap()
    }

    #[test]
    fn pairs_apply_in_both_directions() {
        let text =
            r#"[{"clusterIdMapping": {"a": "b"}, "RBDPoolIDMapping": [{"1": "2"}], "CephFSFscIDMapping": null}]"#;
        let pools = vec![(PoolNumber(1), PoolNumber(2)), (PoolNumber(2), PoolNumber(1))];
        assert_eq!(parse(&id("b"), text), Ok(vec![Peer { cluster: id("a"), pools }]));
        assert_eq!(parse(&id("c"), text), Ok(Vec::new()));
    }

    #[test]
    fn only_a_declared_cluster_is_lost() {
        let text = r#"[{"clusterIDMapping": {"a": "b"}}, null, {"lostClusterIDs": [" a"]}]"#;
        assert_eq!(parse_lost(text), Ok(vec![id("a")]));
        assert!(parse_lost(r#"[{"lostClusterIDs": "a"}]"#).unwrap_err().message.contains("expected a sequence"));
    }

    #[test]
    fn a_pool_name_is_refused() {
        let text = r#"[{"clusterIDMapping": {"a": "b"}, "RBDPoolIDMapping": [{"rbd": "2"}]}]"#;
        assert!(parse(&id("a"), text).unwrap_err().message.contains("\"rbd\" is not a pool number"));
    }
}
