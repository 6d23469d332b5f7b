//! Listing devices, and finding those that reach an address.

use std::time::Duration;

use verbus_transport::devices::{self, Link, PortState};

/// Spent in full whenever some local address has no way to the host.
const WAIT: Duration = Duration::from_secs(2);

#[test]
fn the_list_is_empty_unless_the_kernel_and_the_build_have_rdma() {
    let in_kernel = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    let has_rdma = in_kernel > 0 && cfg!(feature = "rdma");
    assert_eq!(devices::list().is_ok_and(|list| list.is_empty()), !has_rdma);
    assert!(
        devices::reaching("shm://local", Duration::ZERO)
            .unwrap()
            .is_empty()
    );
    assert!(devices::reaching("127.0.0.1", Duration::ZERO).is_err());
}

#[test]
#[ignore = "needs the lab"]
fn lab_devices_are_described() {
    let _down = verbus_lab::Change::interface_down("eth1");
    let list = devices::list().unwrap();
    let names: Vec<_> = list.iter().map(|device| &device.name).collect();
    assert_eq!(names, ["rxe0", "rxe1", "rxe_far", "rxe_near"]);
    let (device, port) = (&list[0], &list[0].ports[0]);
    assert_eq!(
        (device.inline_max, device.xrc, device.datagrams),
        (Some(512), false, true)
    );
    assert_eq!(
        (port.link, port.state, port.mtu),
        (Link::Roce, PortState::Active, 4096)
    );
    assert_eq!(port.rate.unwrap().to_string(), "2.5 Gb/s (1X SDR)");
    let gids: Vec<_> = port.gids.iter().map(ToString::to_string).collect();
    assert!(
        gids.iter()
            .any(|gid| gid.ends_with("(192.0.2.1, RoCE v2, eth0)")),
        "{gids:?}"
    );
    let down = &list[1].ports[0];
    assert_eq!((down.state, down.rate), (PortState::Down, None));
}

#[test]
#[ignore = "needs the lab"]
fn lab_the_default_path_has_the_gid_of_its_source_address() {
    for (host, device, source) in [
        ("192.0.2.1", "rxe0", "192.0.2.1"),
        ("[fd01::1]", "rxe1", "fd01::1"),
        ("203.0.113.2", "rxe_near", "203.0.113.1"),
    ] {
        let paths = devices::reaching(&format!("rdma://{host}:1"), WAIT).unwrap();
        let path = &paths[0];
        assert!(path.is_default && path.device == device, "{paths:?}");
        assert_eq!((path.source.to_string(), path.mtu), (source.into(), 4096));
        assert_eq!(
            path.gid.as_ref().unwrap().address.to_canonical(),
            path.source
        );
        println!("{paths:?}");
    }
    let nobody = format!("rdma://{}:1", verbus_lab::NOBODY);
    assert!(devices::reaching(&nobody, WAIT).unwrap().is_empty());
}
