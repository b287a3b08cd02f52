//! Helpers that test LUKS headers on a kernel without dm-crypt. Key rotation needs only the header.

use aes::Aes256;
use aes::cipher::KeyInit;
use serde_json::{Value, json};
use xts_mode::{Xts128, get_tweak_default};

use super::{Driver, Lab, Mode, Spot, Vault, block, image_of, shell};

pub const LUKS2: &str = "--luks2-keyslots-size=1m";

/// Stages an encrypted volume as if it were not encrypted, and writes a LUKS header that the volume's key in Vault
/// opens.
pub fn stage_header_only(lab: &Lab, driver: &Driver, vault: &Vault, id: &str, format: &str) -> Spot {
    let (spot, record) = (lab.spot(image_of(id)), lab.record(id));
    let write = |record: &Value| lab.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", lab.spec(id)));
    let mut plain = record.clone();
    (plain["encryption"], plain["parameters"]) = (Value::Null, json!({}));
    write(&plain);
    driver.stage(id, &spot, &block(Mode::SingleNodeWriter)).unwrap();
    write(&record);
    shell(&format!(
        "printf %s {} | cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 {format} --key-file=- {:?}",
        vault.passphrase(id),
        spot.staging.join(id)
    ));
    spot
}

/// Returns whether the passphrase opens the LUKS header in this file or device.
pub fn opens(header: &std::path::Path, passphrase: &str) -> bool {
    shell(&format!(
        "printf %s {passphrase} | cryptsetup open --test-passphrase --key-file=- {header:?} && echo yes || true"
    )) == "yes"
}

/// Returns whether one of the keys that the volume's record names opens the LUKS header in the image.
pub fn unlocks(lab: &Lab, vault: &Vault, id: &str) -> bool {
    let (encryption, file, stored) = (lab.record(id)["encryption"].take(), lab.path(image_of(id)), vault.names());
    lab.sh(&format!("rbd export --no-progress {} - >{file:?}", lab.spec(id)));
    let keys = ["keys", "retired"].iter().filter_map(|list| encryption[list].as_array()).flatten();
    keys.filter_map(|key| stored.iter().find(|name| key["name"] == **name))
        .any(|name| opens(&file, &vault.passphrase(name)))
}

/// Writes a LUKS header with this passphrase and some ciphertext to a new volume, as its first staging and use would.
pub fn imitate_use(lab: &Lab, image: &str, passphrase: &str) {
    let file = lab.path(image_of(image));
    lab.sh(&format!(
        "truncate -s 17M {file:?}
         printf %s {passphrase} | cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 --offset=32768 --sector-size=512 {LUKS2} --key-file=- {file:?}
         head -c 64K /dev/urandom | dd of={file:?} bs=1M seek=16 conv=notrunc status=none
         rbd import --no-progress {file:?} {filler}; rbd export-diff --no-progress {filler} - | rbd import-diff --no-progress - {spec}; rbd rm --no-progress {filler}",
        filler = format_args!("{}-filler", lab.spec(image)),
        spec = lab.spec(image)
    ));
}

/// Returns the volume key and the first 64 KiB of plaintext, or `None` if the passphrase is wrong. This supports only
/// AES-256 with sectors of 512 bytes.
pub fn decrypt(lab: &Lab, id: &str, passphrase: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let file = lab.path(image_of(id));
    lab.sh(&format!("rbd export --no-progress {} - >{file:?}", lab.spec(id)));
    opens(&file, passphrase).then(|| {
        let dump =
            shell(&format!("printf %s {passphrase} | cryptsetup luksDump -q --dump-master-key --key-file=- {file:?}"));
        let key = hex::decode(dump.rsplit(':').next().unwrap().split_whitespace().collect::<String>()).unwrap();
        let [one, other] = [&key[..32], &key[32..]].map(|half| Aes256::new_from_slice(half).unwrap());
        let mut data = std::fs::read(file).unwrap()[16 << 20..][..64 << 10].to_vec();
        Xts128::new(one, other).decrypt_area(&mut data, 512, 0, get_tweak_default);
        (key, data)
    })
}
