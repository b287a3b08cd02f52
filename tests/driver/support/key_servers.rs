//! KMS config entries for KMIP and for each cloud provider. The entries lead to the servers that `scripts/test --all`
//! starts.

use std::collections::BTreeMap;
use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::clouds::Clouds;
use super::{Lab, skip};

pub const PROVIDERS: [&str; 6] = ["kmip", "kmip-get", "aws", "aws-sts", "azure", "ibm"];

type Values = Vec<(&'static str, Vec<u8>)>;

pub struct KeyServers {
    pub clouds: Clouds,
    pub entries: Value,
    /// The data of each Kubernetes Secret, by the Secret's namespace and name.
    secrets: BTreeMap<(&'static str, &'static str), Values>,
}

impl KeyServers {
    /// Writes the lab's KMS config and credentials, and points the lab's drivers at the key servers. Without the
    /// servers, this marks the test as skipped and returns `None`.
    pub fn for_lab(lab: &mut Lab) -> Option<Self> {
        let dir = super::ceph::lab_dir().join("keys");
        let Ok(ip) = fs::read_to_string(dir.join("address")) else {
            skip("it needs --all, for the key servers");
            return None;
        };
        let (ip, file) = (ip.trim(), |name| fs::read(dir.join(name)).unwrap());
        let line = |name| file(name).trim_ascii().to_vec();
        let kmip = |remotely| json!({"KMS_PROVIDER": "kmip", "KMIP_ENDPOINT": format!("{ip}:5696"), "USE_CRYPTO_RPC": remotely, "READ_TIMEOUT": 30});
        let entries = json!({
            "kmip": kmip("true"),
            "kmip-get": kmip("false"),
            "aws": {"KMS_PROVIDER": "aws-metadata", "AWS_REGION": "eu-west-1"},
            "aws-sts": {"encryptionKMSType": "aws-sts-metadata"},
            "azure": {"KMS_PROVIDER": "azure-kv", "AZURE_VAULT_URL": "https://lab.vault.azure.net/", "AZURE_CLIENT_ID": "client", "AZURE_TENANT_ID": "tenant"},
            "ibm": {"KMS_PROVIDER": "ibmkeyprotect", "IBM_KP_SERVICE_INSTANCE_ID": "instance"},
            "m": {"encryptionKMSType": "metadata"},
        });
        let bundle = [file("lab.crt"), file("lab.key")].concat();
        let secrets = BTreeMap::from([
            (
                ("default", "ceph-csi-kmip-credentials"),
                vec![
                    ("CA_CERT", file("kmip.crt")),
                    ("CLIENT_CERT", bundle),
                    ("CLIENT_KEY", file("lab.key")),
                    ("UNIQUE_IDENTIFIER", line("kmip-key")),
                ],
            ),
            (
                ("default", "ceph-csi-aws-credentials"),
                vec![
                    ("AWS_ACCESS_KEY_ID", "lab".into()),
                    ("AWS_SECRET_ACCESS_KEY", "aws-secret".into()),
                    ("AWS_CMK_ARN", line("aws-key")),
                ],
            ),
            (
                ("team", "ceph-csi-aws-credentials"),
                vec![
                    ("awsRoleARN", "arn:aws:iam::123456789012:role/team".into()),
                    ("awsCMKARN", line("aws-key")),
                    ("awsRegion", "eu-west-1".into()),
                ],
            ),
            (("default", "ceph-csi-azure-credentials"), vec![("CLIENT_CERT", file("lab.p12"))]),
            (
                ("default", "ceph-csi-kp-credentials"),
                vec![("IBM_KP_SERVICE_API_KEY", "api-key".into()), ("IBM_KP_CUSTOMER_ROOT_KEY", "root-key".into())],
            ),
        ]);
        // Credential files hold text. Azure's PKCS #12 file is binary and is left out, so Azure gets the PEM
        // certificate that KMIP uses.
        for (name, value) in secrets.values().flatten().filter(|(_, value)| value.is_ascii()) {
            fs::write(lab.path("credentials/east").join(name), value).unwrap();
        }
        lab.write_kms(&entries);
        fs::write(lab.path("identity"), "an-identity-token").unwrap();
        let clouds = Clouds::start(&dir, format!("{ip}:5000"));
        let (authority, identity) = (super::text(&dir.join("lab.crt")), super::text(&lab.path("identity")));
        lab.environment = vec![
            ("HTTPS_PROXY", clouds.proxy.clone()),
            ("NO_PROXY", ip.to_owned()),
            ("SSL_CERT_FILE", authority.clone()),
            ("AWS_CA_BUNDLE", authority.clone()),
            ("REQUESTS_CA_BUNDLE", authority),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", identity),
        ];
        Some(Self { clouds, entries, secrets })
    }

    /// Returns the Secrets and their namespace as a Kubernetes list, for `kubectl apply`.
    pub fn objects(&self) -> Value {
        let secret = |((namespace, name), values): (&(&str, &str), &Values)| {
            let data = BTreeMap::from_iter(values.iter().map(|(key, value)| (key, STANDARD.encode(value))));
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}, "data": data})
        };
        let team = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}});
        json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter([team].into_iter().chain(self.secrets.iter().map(secret)))})
    }
}
