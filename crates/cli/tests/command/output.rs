//! The file that `run` writes.

use std::collections::BTreeMap;
use std::fs;

use insta::assert_snapshot;

use crate::sandbox::Sandbox;

#[test]
fn an_output_is_read_back_with_its_options() {
    let sandbox = Sandbox::new();
    for output in ["o.safetensors", "o.npz"] {
        for dtype in ["f32", "f16", "bf16"] {
            let options = "--causal --window 2, --anchor top-left --scale -0.3";
            let first = sandbox.json(&format!("run plain.safetensors {options} --dtype {dtype} -o {output}"));
            let second = sandbox.json(&format!("run plain.safetensors {output} --dtype {dtype} --check"));
            assert_eq!(second["problem"], first["problem"]);
            assert_eq!(second["layout"]["basis"], "metadata");
            assert_eq!(second["stored"]["file"], output);
            assert_eq!(second["stored"]["check"], second["check"]);
        }
    }
    assert_snapshot!(
        format!("{:?}", BTreeMap::from_iter(sandbox.metadata("o.safetensors"))),
        @r#"{"anchor": "top-left", "causal": "true", "heedful_format": "1", "layout": "blhd", "scale": "-0.3", "window": "2,-1"}"#
    );
}

#[test]
fn a_format_that_cannot_hold_the_result_is_refused() {
    assert_snapshot!(
        Sandbox::new().fails(2, "run stored.npz -o out.npy"),
        @"cannot write out.npy: an .npy file holds one array, and there are several; name a .safetensors or .npz file"
    );
}

#[test]
fn an_unwritable_output_is_reported_before_any_work() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("folder")).unwrap();
    for flags in ["-o missing/o.npz", "-o folder", "-o missing/", "-o q.npy/o.npz", "--json missing/report.json"] {
        let line = format!("run stored.npz {flags}");
        assert!(sandbox.fails(2, &line).starts_with("cannot write "));
        sandbox.command(&line).assert().stdout("");
    }
}

#[test]
fn an_output_over_an_input_is_refused_by_any_path() {
    let sandbox = Sandbox::new();
    let original = sandbox.read("stored.npz");
    fs::create_dir(sandbox.path("folder")).unwrap();
    fs::hard_link(sandbox.path("stored.npz"), sandbox.path("hard.npz")).unwrap();
    let mut aliases = vec!["stored.npz", "./folder/../stored.npz", "hard.npz"];
    #[cfg(unix)]
    std::os::unix::fs::symlink("stored.npz", sandbox.path("soft.npz")).unwrap();
    aliases.extend(cfg!(unix).then_some("soft.npz"));
    for alias in aliases {
        for flag in ["-o", "--json"] {
            let message = sandbox.fails(2, &format!("run stored.npz {flag} {alias}"));
            assert_eq!(message, format!("the output {alias} is the input stored.npz; choose another name for it"));
        }
    }
    assert_eq!(sandbox.read("stored.npz"), original);
    assert_snapshot!(
        sandbox.fails(2, "run stored.npz -o same --json folder/../same"),
        @"--output and --json both name same; give each a file of its own"
    );
}

#[cfg(unix)]
#[test]
fn an_output_is_an_ordinary_file_that_keeps_its_permissions_and_links() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let sandbox = Sandbox::new();
    let mode = |name| fs::metadata(sandbox.path(name)).unwrap().permissions().mode() & 0o777;
    sandbox.write("ordinary", "");
    symlink("o.npz", sandbox.path("link.npz")).unwrap();
    let before = sandbox.listing().len();
    sandbox.succeeds("run stored.npz -o link.npz");
    assert_eq!(mode("o.npz"), mode("ordinary"));

    fs::set_permissions(sandbox.path("o.npz"), fs::Permissions::from_mode(0o640)).unwrap();
    sandbox.succeeds("run stored.npz -o link.npz");
    assert_eq!(mode("o.npz"), 0o640);
    assert!(sandbox.path("link.npz").is_symlink());
    assert_eq!(sandbox.listing().len(), before + 1);
}
