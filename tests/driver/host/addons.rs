//! Tests of the csi-addons calls for identity, network fences, and reclaiming space offline.

use crate::support::addons::*;
use crate::support::*;

#[test]
fn the_controller_and_the_node_announce_their_own_csi_addons_capabilities() {
    let lab = Lab::on(Cluster::main(), "rbd");
    for (flag, service, count) in [("--controllerserver", 1, 11), ("--nodeserver", 2, 4)] {
        let driver = lab.driver_with(|command| _ = command.arg(flag));
        assert_eq!(driver.call(GetIdentityRequest {}).unwrap().name, "stateless.rbd.csi");
        let found = driver.call(GetCapabilitiesRequest {}).unwrap().capabilities;
        assert_eq!(
            (found[0].r#type, found.len()),
            (Some(capability::Type::Service(capability::Service { r#type: service })), count)
        );
    }
}

#[test]
fn a_fenced_network_cannot_write_until_it_is_unfenced() {
    let lab = Lab::alone(&[]);
    let (driver, parameters) = (lab.driver(), || strings(&[("clusterID", "east")]));
    let cidrs = |texts: &[&str]| texts.iter().map(|text| Cidr { cidr: text.to_string() }).collect();
    let fence = |texts: &[&str]| {
        driver.call(FenceClusterNetworkRequest { parameters: parameters(), cidrs: cidrs(texts), ..Default::default() })
    };
    let unfence = |texts: &[&str]| {
        driver.call(UnfenceClusterNetworkRequest {
            parameters: parameters(),
            cidrs: cidrs(texts),
            ..Default::default()
        })
    };
    let list =
        || driver.call(ListClusterFenceRequest { parameters: parameters(), ..Default::default() }).unwrap().cidrs;

    for bad in
        [&[][..], &["192.0.2.0/24", "192.0.2.1"], &["192.0.2.0/24", "192.0.2.0/33"], &["192.0.2.0/24", "0.0.0.0/0"]]
    {
        assert_refused(fence(bad), Code::InvalidArgument, "");
    }
    assert_refused(
        driver.call(FenceClusterNetworkRequest { cidrs: cidrs(&["::1/128"]), ..Default::default() }),
        Code::InvalidArgument,
        "clusterID",
    );
    for everything in [&["0.0.0.0/1", "128.0.0.0/1"][..], &["::/1", "8000::/1"], &["127.0.0.0/8"]] {
        assert_refused(fence(everything), Code::InvalidArgument, "every");
    }
    assert_eq!(list(), []);

    fence(&["198.51.100.9/24"]).and(fence(&["198.51.100.0/24", "2001:db8:7::/48"])).unwrap();
    assert_eq!(list(), cidrs(&["198.51.100.0/24", "2001:db8:7::/48"]));
    assert_refused(unfence(&["198.51.100.0/24"]), Code::PermissionDenied, "osd blocklist");
    lab.sh("ceph auth caps client.csi mon 'profile rbd, allow command \"osd blocklist\"' osd 'profile rbd'
            ceph osd blocklist add 203.0.113.5; ceph osd blocklist add 203.0.113.6:0/77");
    unfence(&["198.51.100.0/24", "2001:db8:7::/48", "203.0.113.0/24", "192.0.2.0/24"]).unwrap();
    assert_eq!(list(), []);
    assert!(lab.sh("ceph osd blocklist ls").contains("203.0.113.6:0/77"));

    lab.sh("ceph osd blocklist range add ::/1");
    assert_refused(fence(&["8000::/1"]), Code::InvalidArgument, "everything");
    unfence(&["::/1"]).unwrap();

    let clients =
        driver.call(GetFenceClientsRequest { parameters: parameters(), ..Default::default() }).unwrap().clients;
    assert_eq!(clients[0].id, lab.sh("ceph fsid"));
    let own = [clients[0].addresses[0].cidr.as_str()];
    fence(&own).unwrap();
    assert_refused(driver.create(lab.request("v", MIB, &[])), Code::Unavailable, "blocklisted");
    let monitor = format!("{}/32", lab.cluster.monitor("v2").split(':').nth(1).unwrap());
    assert_refused(fence(&[&monitor]), Code::InvalidArgument, "everything");
    fence(&own).and(unfence(&own)).unwrap();
    retry(|| driver.create(lab.request("v", MIB, &[])));
}

#[test]
fn zeros_are_freed_only_while_nobody_uses_the_volume() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    let reclaim = || {
        let reply = driver.call(ControllerReclaimSpaceRequest { volume_id: id.clone(), ..Default::default() }).unwrap();
        [reply.pre_usage, reply.post_usage].map(|usage| usage.unwrap().usage_bytes / MIB)
    };
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    write_device(&spot.target, 0, &vec![0; 12 << 20]).and(write_device(&spot.target, 5 * MIB, &pattern(1))).unwrap();
    assert_eq!(reclaim(), [12, 12]);
    assert_refused(driver.trim(&id, &spot), Code::Unimplemented, "raw block");
    driver.take_down(&id, &spot);
    let checksum = lab.checksum(&lab.spec(&id));
    assert_eq!((reclaim(), lab.checksum(&lab.spec(&id))), ([12, 4], checksum));
}

#[test]
fn a_node_that_ceph_csi_has_fenced_is_unfenced_after_the_cool_down() {
    const LENGTH: u32 = 94_670_856;
    let lab = Lab::alone(&[]);
    lab.sh("ceph auth caps client.csi mon 'profile rbd, allow command \"osd blocklist\"' osd 'profile rbd'");
    let (plain, fencing) = (lab.driver(), lab.node("a"));
    let ask = |driver: &Driver| {
        driver.call(GetFenceClientsRequest { parameters: strings(&[("clusterID", "east")]), ..Default::default() })
    };
    let own = ask(&plain).unwrap().clients[0].addresses[0].cidr.clone();
    // The range is removed first, because Ceph keeps the expiry time of a range that is already in the blocklist.
    let fence_for = |seconds: u32| {
        lab.sh(&format!("ceph osd blocklist range rm {own}; ceph osd blocklist range add {own} {seconds}"))
    };
    let is_fenced = || !lab.sh("ceph osd blocklist ls").is_empty();
    for (driver, seconds) in [(&fencing, 157_784_760), (&fencing, 3600), (&plain, LENGTH - 301)] {
        fence_for(seconds);
        ask(driver).unwrap();
        assert!(is_fenced());
    }
    fence_for(LENGTH);
    assert_refused(ask(&fencing), Code::Unavailable, "five minutes");
    fence_for(LENGTH - 301);
    ask(&fencing).unwrap();
    assert!(!is_fenced());
}

/// librbd crashes if a write arrives while it sparsifies any of the images that are refused here.
#[test]
fn on_an_erasure_coded_pool_only_images_that_librbd_can_sparsify_safely_are_sparsified() {
    let lab = Lab::alone(&["bluestore", "three-osds"]);
    lab.sh("ceph osd erasure-code-profile set small k=2 m=1 crush-failure-domain=osd
            ceph osd pool create coded 1 1 erasure small
            ceph osd pool set coded allow_ec_overwrites true");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let with_zeros = |name: &str, features: &str, source: Option<&str>| {
        let mut request = lab.request(name, 16 * MIB, &[("dataPool", "coded"), ("imageFeatures", features)]);
        if let Some(source) = source {
            request.volume_content_source = lab.copy_request(name, 0, source).volume_content_source;
        }
        let id = retry(|| driver.create(request.clone())).volume_id;
        driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
        write_device(&spot.target, 0, &vec![0; 12 << 20]).unwrap();
        write_device(&spot.target, 5 * MIB, &pattern(1)).unwrap();
        driver.take_down(&id, &spot);
        id
    };
    let reclaim = |id: &str| {
        let reply = driver.call(ControllerReclaimSpaceRequest { volume_id: id.to_owned(), ..Default::default() })?;
        Answer::Ok([reply.pre_usage, reply.post_usage].map(|usage| usage.unwrap().usage_bytes / MIB))
    };
    let object_map = "layering,exclusive-lock,object-map";

    let plain = with_zeros("plain", "layering", None);
    assert_refused(reclaim(&plain), Code::Unimplemented, "has no object map");

    // An object map that is enabled later is invalid until it is rebuilt.
    let spec = lab.spec(&plain);
    lab.sh(&format!("rbd feature enable {spec} exclusive-lock; rbd feature enable {spec} object-map"));
    assert_refused(reclaim(&plain), Code::Unimplemented, "has an invalid object map");
    lab.sh(&format!("rbd object-map rebuild --no-progress {spec}"));
    let checksum = lab.checksum(&spec);
    assert_eq!((reclaim(&plain).unwrap(), lab.checksum(&spec)), ([12, 4], checksum));

    let clone = with_zeros("clone", object_map, Some(&plain));
    assert_refused(reclaim(&clone), Code::Unimplemented, "is a clone");
    lab.ask_until_done(&["flatten", &clone]);
    assert_eq!(retry(|| reclaim(&clone))[1], 4);
}
