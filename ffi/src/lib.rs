//! The C library of verbus. `include/verbus.h` is generated from this, and states its rules.
//!
//! # Safety
//! Handles are checked. Every other pointer must be null, or valid for the length given with it
//! or up to its NUL. Callbacks must return normally.

#![allow(
    non_camel_case_types,
    clippy::enum_variant_names,
    reason = "these are the names in C"
)]
#![allow(clippy::missing_safety_doc, reason = "one contract, above")]

mod accept;
mod archive;
mod arguments;
mod client;
mod confirmations;
mod events;
mod handles;
mod history;
mod lifetime;
mod node;
mod peer;
mod publisher;
mod region;
mod remote;
mod server;
mod slots;
mod stats;
mod status;
mod subscriber;
mod wait_set;
mod waiting;

/// The version of the library that is running, such as "0.1.0". VERBUS_VERSION is the header's.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
#[test]
fn the_header_is_current() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let version = format!("\n#define VERBUS_VERSION {:?}", env!("CARGO_PKG_VERSION"));
    let builder = cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap())
        .with_after_include(version)
        .with_src(folder.join("src/lib.rs"));
    let (mut generated, header) = (Vec::new(), folder.join("include/verbus.h"));
    builder.generate().unwrap().write(&mut generated);
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let is_current = std::fs::read(header).unwrap() == generated;
    assert!(is_current, "run `UPDATE=1 cargo test -p verbus-ffi`");
}
