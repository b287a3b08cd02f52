//! ceph-csi's `config.json`, read as leniently as Go reads it: keys in any case, unknown keys
//! skipped, `null` the same as absent.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::monitor::Monitors;
use super::text;
use crate::error::{Result, bail, ensure, error};
use crate::id::{ClusterId, Namespace};

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Fsid(String);

impl Fsid {
    pub fn new(text: &str) -> Result<Self> {
        let lengths: Vec<usize> = text.split('-').map(str::len).collect();
        let well_formed = lengths == [8, 4, 4, 4, 12] && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        ensure!(well_formed, Invalid, "fsid {text:?} is not a UUID; `ceph fsid` prints it");
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl fmt::Display for Fsid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ClusterConfig {
    pub id: ClusterId,
    pub monitors: Monitors,
    pub fsid: Option<Fsid>,
    pub namespace: Namespace,
    /// The network namespace in which images are mapped.
    pub net_namespace: Option<PathBuf>,
    /// `None` leaves it to the flags, and so does an empty list of labels.
    pub read_affinity: Option<bool>,
    pub crush_labels: Vec<String>,
}

/// A fault in one entry is kept with that entry, so that it stops no other cluster.
#[derive(Debug, Default, PartialEq)]
pub struct ClusterList {
    pub entries: BTreeMap<ClusterId, Result<Arc<ClusterConfig>>>,
    /// Faults of entries that have no usable clusterID.
    pub unnamed_faults: Vec<String>,
}

impl ClusterList {
    pub fn parse(text: &str) -> Result<Self> {
        let mut list = Self::default();
        for (index, item) in json_items(text)?.iter().enumerate().filter(|(_, item)| !item.is_null()) {
            match Object::new(item).and_then(|object| Ok((object.cluster_id()?, object))) {
                Ok((id, object)) => {
                    let entry = if list.entries.contains_key(&id) {
                        Err(error!(Invalid, "duplicate clusterID: it has more than one entry; keep one"))
                    } else {
                        object.cluster(id.clone()).map(Arc::new)
                    };
                    list.entries.insert(id, entry);
                }
                Err(fault) => list.unnamed_faults.push(format!("entry {}: {fault}", index + 1)),
            }
        }
        Ok(list)
    }
}

pub(super) fn json_items(text: &str) -> Result<Vec<Value>> {
    if text::trim(text).is_empty() {
        return Ok(Vec::new());
    }
    // Leading blank lines stay, so that the line numbers of errors are right.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(text::is_padding);
    match serde_json::from_str(text).map_err(|cause| error!(Invalid, "not valid JSON: {cause}"))? {
        Value::Array(items) => Ok(items),
        Value::Null => Ok(Vec::new()),
        _ => bail!(Invalid, "the file must hold a list, in [ and ]"),
    }
}

pub(super) struct Object<'a>(Option<&'a Map<String, Value>>);

impl<'a> Object<'a> {
    pub fn new(value: &'a Value) -> Result<Self> {
        ensure!(value.is_object(), Invalid, "expected an object, in {{ and }}");
        Ok(Self(value.as_object()))
    }

    fn get(&self, key: &str) -> Result<Option<&'a Value>> {
        let fields = self.0.into_iter().flatten();
        let mut matches = fields
            .filter(|(name, value)| name.trim().eq_ignore_ascii_case(key) && !value.is_null())
            .map(|(_, value)| value);
        let first = matches.next();
        ensure!(matches.all(|other| Some(other) == first), Invalid, "{key:?} is given twice with different values");
        Ok(first)
    }

    fn child(&self, key: &str) -> Result<Self> {
        self.get(key)?.map_or(Ok(Self(None)), Self::new).map_err(|fault| fault.about(format!("{key:?}")))
    }

    pub fn field<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::deserialize(value).map_err(|cause| error!(Invalid, "{key:?}: {cause}"));
        self.get(key)?.map(convert).transpose()
    }

    fn string(&self, key: &str) -> Result<Option<String>> {
        let value = self.field::<String>(key)?.map(|value| text::trim(&value).to_owned());
        Ok(value.filter(|value| !value.is_empty()))
    }

    fn cluster_id(&self) -> Result<ClusterId> {
        ClusterId::new(&self.string("clusterID")?.ok_or_else(|| error!(Invalid, "it has no \"clusterID\""))?)
    }

    fn cluster(&self, id: ClusterId) -> Result<ClusterConfig> {
        let (rbd, affinity) = (self.child("rbd")?, self.child("readAffinity")?);
        let monitors: Vec<Option<String>> = match self.get("monitors")? {
            Some(Value::String(list)) => vec![Some(list.clone())],
            _ => self.field("monitors")?.unwrap_or_default(),
        };
        let namespace = rbd.string("radosNamespace")?.or(self.string("radosNamespace")?);
        Ok(ClusterConfig {
            id,
            monitors: Monitors::parse(monitors.iter().flatten().map(String::as_str))?,
            fsid: self.string("fsid")?.as_deref().map(Fsid::new).transpose()?,
            namespace: Namespace::new(&namespace.unwrap_or_default())?,
            net_namespace: rbd.string("netNamespaceFilePath")?.map(PathBuf::from),

            read_affinity: affinity.field("enabled")?,
            crush_labels: affinity.field("crushLocationLabels")?.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    const CLEAN: &str = r#"[{"clusterID":"a","monitors":["192.0.2.1"],"rbd":{"radosNamespace":"n"}}]"#;

    fn fault(text: &str) -> String {
        match ClusterList::parse(text) {
            Err(fault) => fault.message,
            Ok(list) => {
                let named = list.entries.into_values().filter_map(|entry| entry.err());
                named.map(|fault| fault.message).chain(list.unnamed_faults).collect()
            }
        }
    }

    #[test]
    fn untidy_files_read_like_a_clean_one() {
        let clean = ClusterList::parse(CLEAN).unwrap();
        assert_eq!(clean.entries.values().next().unwrap().as_ref().unwrap().namespace.as_str(), "n");
        for text in [
            &format!("\u{feff}\r\n{}\r\n\x1a", CLEAN.replace(',', ",\r\n\t")),
            r#"[null,{"ClusterId":" a\n","MONITORS":"192.0.2.1","Rbd":{"RadosNamespace":"n"}}]"#,
            r#"[{"clusterID":"a","monitors":[null,"192.0.2.1",""],"radosNamespace":"n","rbd":null}]"#,
            r#"[{"clusterID":"a","monitors":["[v2:192.0.2.1:3300,v1:192.0.2.1:6789]"],"fsid":"",
                "namespace":"rook-ceph","cephFS":{"radosNamespace":"x"},"readAffinity":{},
                "rbd":{"radosNamespace":"n","netNamespaceFilePath":"","mirrorCount":0}}]"#,
        ] {
            assert_eq!(ClusterList::parse(text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn nothing_is_an_empty_list() {
        for text in ["", "\u{feff} \r\n", "[]", "null"] {
            assert_eq!(ClusterList::parse(text).unwrap(), ClusterList::default());
        }
    }

    #[test]
    fn faults_name_their_cause() {
        for (text, cause) in [
            ("\n[{\"clusterID\":\"a\",}]", "trailing comma at line 2"),
            (r#"{"clusterID":"a"}"#, "must hold a list"),
            (r#"[{"monitors":["m"]}]"#, "entry 1: it has no \"clusterID\""),
            (r#"[{"clusterID":1}]"#, "expected a string"),
            (r#"[{"clusterID":"a"}]"#, "lists no address"),
            (r#"[{"clusterID":"a","clusterid":"b"}]"#, "twice"),
            (r#"[{"clusterID":"a","monitors":["m"],"fsid":"x"}]"#, "UUID"),
            (r#"[{"clusterID":"a","monitors":["m"],"rbd":[]}]"#, "\"rbd\": expected an object"),
            (r#"[{"clusterID":"a","monitors":["m"]},{"clusterID":"a","monitors":["n"]}]"#, "duplicate clusterID"),
        ] {
            assert!(fault(text).contains(cause), "{text}: {}", fault(text));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn order_case_and_layout_do_not_matter(
            ids in prop::collection::btree_set("[a-z]{1,8}", 1..6),
            id_key in "(?i-u)clusterID",
            monitors_key in "(?i-u)monitors",
            unknown in "x[a-z]{0,8}",
        ) {
            let clean: Value = ids.iter().map(|id| json!({"clusterID": id, "monitors": [id]})).collect();
            let untidy: Value = ids.iter().rev().map(|id| json!({&id_key: id, &monitors_key: [id], &unknown: [1]})).collect();
            let list = ClusterList::parse(&format!("{untidy:#}").replace('\n', "\r\n")).unwrap();
            prop_assert_eq!(list.entries.values().flatten().count(), ids.len());
            prop_assert_eq!(list, ClusterList::parse(&clean.to_string()).unwrap());
        }

        #[test]
        fn a_half_written_file_is_never_taken_as_whole(end in 1..CLEAN.len()) {
            prop_assert!(ClusterList::parse(&CLEAN[..end]).is_err());
        }
    }
}
