//! Pauses the driver before and after each change to a volume's keys. Ceph cannot fence writes to Vault, nor a run of
//! cryptsetup.

use serde_json::json;

use crate::support::luks::{LUKS2, stage_header_only, unlocks};
use crate::support::*;

#[test]
fn a_paused_call_never_loses_a_key_and_leaves_no_orphaned_key() {
    let trial = Trial::new();
    let (lab, steady) = (&trial.lab, &trial.steady);
    let Some(vault) = Vault::for_lab(lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let request = |name: &str| lab.request(name, MIB, &encrypted("v"));
    let create = |name: &str| retry(|| steady.create(request(name))).volume_id;
    let assert_has_key_and_delete = |id: String| {
        assert!(!vault.passphrase(&id).is_empty());
        retry(|| steady.delete(&id));
    };

    let creating = || {
        trial.across_every_pause(
            "encrypted create",
            str::to_owned,
            |driver, name| driver.create(request(name)),
            |_, made| made.volume_id,
            |_, id| assert_has_key_and_delete(id),
        );
    };
    let deleting = || {
        trial.across_every_pause(
            "encrypted delete",
            |name| (name.to_owned(), create(name)),
            |driver, (_, id)| driver.delete(id),
            |(name, _), ()| create(name),
            |_, id| assert_has_key_and_delete(id),
        );
    };
    // The paused driver keeps the staging path locked, so a second rotation cannot start. An expansion takes the
    // volume's lock over instead.
    let rotating = || {
        trial.across_every_pause(
            "key rotation",
            |name| {
                let id = create(name);
                (stage_header_only(lab, steady, &vault, &id, LUKS2), id)
            },
            |driver, (_, id)| {
                if std::ptr::eq(driver, steady) { steady.expand(id, MIB).map(drop) } else { driver.rotate(id) }
            },
            |(_, id), ()| assert!(unlocks(lab, &vault, id)),
            |(spot, id), ()| {
                assert!(unlocks(lab, &vault, id));
                retry(|| steady.rotate(id));
                assert!(unlocks(lab, &vault, id));
                steady.take_down(id, spot);
                retry(|| steady.delete(id));
            },
        );
    };
    let scenarios: [&(dyn Fn() + Sync); 3] = [&creating, &deleting, &rotating];
    in_parallel(scenarios.len(), |index| scenarios[index]());
    trial.run(&[]);
    assert_eq!(vault.names(), [""; 0]);
}
