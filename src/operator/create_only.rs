//! Makes a list of Kubernetes objects safe to apply in a cluster that has some of those objects already.
//!
//! Objects that are rebuilt from the pool lack the labels, annotations and policies of the originals. `kubectl apply`
//! would remove such fields from an existing object, such as the Pod Security labels of a Namespace.

use serde_json::Value;

/// No stored object has this version, because it is the revision of an empty etcd. kubectl drops the version when it
/// creates an object, and the API server refuses an update that names a version other than the present one.
const NEVER_CURRENT: &str = "1";

/// After this, applying the list can create objects but cannot change any.
pub fn protect_existing_objects(list: &mut Value) {
    let Some(items) = list["items"].as_array_mut() else { return };
    for item in items {
        item["metadata"]["resourceVersion"] = NEVER_CURRENT.into();
    }
}
