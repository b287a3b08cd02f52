//! `doctor --bundle`: collects the facts that a bug report needs.
//!
//! The bundle holds selected values and never a whole file, so a secret in a file cannot get in.
//! An ID is enough to mount or delete a volume, so the unguessable part of each ID and handle is removed.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::doctor::Diagnosis;
use crate::ceph::PoolStatus;
use crate::commands::reports::catalogue::timestamp;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::{ClusterId, TOKEN_CHARS, Uuid, without_secret_part};
use crate::session::Backend;

/// Returns the redacted bundle. `program` holds the version and the flags of this process.
pub fn bundle(backend: &Backend, program: Value, diagnosis: &Diagnosis) -> Value {
    let system = rustix::system::uname();
    let config = &backend.config;
    let cluster = |id: &ClusterId| {
        describe_cluster(backend, id).unwrap_or_else(|error| json!({"clusterID": id.as_str(), "error": error.message}))
    };
    let mut all = json!({
        "time": timestamp(SystemTime::now()),
        "program": program,
        "machine": {"kernel": system.release().to_string_lossy(), "architecture": system.machine().to_string_lossy()},
        "config": {"state": config.state().to_string()},
        "clusters": Vec::from_iter(config.cluster_ids().iter().map(cluster)),
        "diagnosis": diagnosis,
        "volumes": diagnosis.volumes,
    });
    redact(&mut all);
    all
}

fn describe_cluster(backend: &Backend, id: &ClusterId) -> Result<Value> {
    let session = backend.connect(id, &Secrets::default())?;
    let entry = &session.access.cluster;
    let cluster = &session.cluster;
    let fills = cluster.pool_stats().unwrap_or_default();
    let pool = |status: PoolStatus| {
        let fill = fills.get(&status.number());
        json!({
            "name": status.pool_name, "number": status.number().0, "full": status.is_full(), "erasureCoded": status.is_erasure_coded(),
            "quotaBytes": status.quota_max_bytes, "storedBytes": fill.map(|fill| fill.stored), "availableBytes": fill.map(|fill| fill.max_avail),
        })
    };
    let mapped = backend.config.mapped_clusters(id).unwrap_or_default();
    Ok(json!({
        "clusterID": id.as_str(),
        "monitors": entry.monitors.to_string(),
        "radosNamespace": entry.namespace.as_str(),
        "mappedTo": Vec::from_iter(mapped.iter().map(ClusterId::as_str)),
        "user": session.access.credentials.user,
        "keyType": session.access.credentials.key_type().to_string(),
        "ceph": cluster.health_report().unwrap_or_else(|error| error.message.into()),
        "pools": Vec::from_iter(cluster.pool_statuses()?.into_iter().map(pool)),
    }))
}

fn redact(value: &mut Value) {
    match value {
        Value::String(text) => *text = without_ids(text),
        Value::Array(items) => items.iter_mut().for_each(redact),
        Value::Object(fields) => fields.values_mut().for_each(redact),
        _ => {}
    }
}

/// Replaces the token of each of this driver's IDs, and the end of each UUID, with `*`.
fn without_ids(text: &str) -> String {
    let is_inside = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let mut redacted = String::new();
    let mut has_seen_id_prefix = false;
    // Each piece is a word, followed by the character that ends the word.
    for piece in text.split_inclusive(|c| !is_inside(c)) {
        let word = piece.trim_end_matches(|c| !is_inside(c));
        let is_token = has_seen_id_prefix && word.len() == TOKEN_CHARS && piece.ends_with(':');
        let uuid_end = (0..=word.len()).find(|&end| Uuid::at_end_of(&word[..end]).is_some());
        redacted += &match uuid_end {
            _ if is_token => "*".to_owned(),
            Some(end) => without_secret_part(&word[..end]) + &word[end..],
            None => word.to_owned(),
        };
        redacted += &piece[word.len()..];
        if ["v1:", "s1:", "g1:"].contains(&piece) {
            has_seen_id_prefix = true;
        }
    }
    redacted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unguessable_part_of_ids_and_handles_is_redacted() {
        let uuid = "0a1b2c3d-1111-2222-3333-444455556666";
        let text = format!(
            "é `x v1:a.b:AAAAARY-5-OwzN5jReAe:csi-vol-5e` 0001-0004-east-0000000000000002-{uuid}, rbd/csi-vol-{uuid}-temp"
        );
        assert_eq!(
            without_ids(&text),
            "é `x v1:a.b:*:csi-vol-5e` 0001-0004-east-0000000000000002-0a1b2c3d*, rbd/csi-vol-0a1b2c3d*-temp"
        );
    }
}
