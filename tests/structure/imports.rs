//! Imports run one way, and only Flink's own crate knows Flink.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use syn::visit::{self, Visit};

use crate::{CRATES, is_test_only, module_path, rust_files, source_folder};

/// Returns every path that a `use` declaration names.
fn flatten(tree: &syn::UseTree) -> Vec<Vec<String>> {
    match tree {
        syn::UseTree::Path(path) => flatten(&path.tree)
            .into_iter()
            .map(|rest| [vec![path.ident.to_string()], rest].concat())
            .collect(),
        syn::UseTree::Name(syn::UseName { ident })
        | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
            vec![vec![ident.to_string()]]
        }
        syn::UseTree::Group(group) => group.items.iter().flat_map(flatten).collect(),
        syn::UseTree::Glob(_) => vec![Vec::new()],
    }
}

/// Collects the names at the crate's root through which a file reaches other modules.
struct RootNames {
    /// How many modules deep the visited code is.
    depth: usize,
    names: BTreeSet<String>,
}

impl RootNames {
    fn add(&mut self, path: &[String]) {
        let supers = path.iter().take_while(|name| *name == "super").count();
        if path.first().is_some_and(|first| first == "crate") {
            self.names.extend(path.get(1).cloned());
        } else if supers > 0 && supers == self.depth {
            self.names.extend(path.get(supers).cloned());
        }
    }
}

impl Visit<'_> for RootNames {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if !is_test_only(&module.attrs) {
            self.depth += 1;
            visit::visit_item_mod(self, module);
            self.depth -= 1;
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        for path in flatten(&item.tree) {
            self.add(&path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(
            &path
                .segments
                .iter()
                .map(|segment| segment.ident.to_string())
                .collect::<Vec<_>>(),
        );
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

/// Returns the top-level modules of a crate, each with the other top-level modules that it imports.
fn imports(name: &str) -> BTreeMap<String, BTreeSet<String>> {
    let folder = source_folder(name);
    let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
    // The module that each re-export at the root comes from.
    let mut origins = BTreeMap::new();
    for file in rust_files(&folder) {
        let syntax = syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap();
        let modules = module_path(&folder, &file);
        let Some(top) = modules.first() else {
            for item in &syntax.items {
                if let syn::Item::Use(item) = item {
                    origins.extend(
                        flatten(&item.tree)
                            .into_iter()
                            .map(|path| (path[path.len() - 1].clone(), path[0].clone())),
                    );
                }
            }
            continue;
        };
        let mut visitor = RootNames {
            depth: modules.len(),
            names: BTreeSet::new(),
        };
        visitor.visit_file(&syntax);
        imports
            .entry(top.clone())
            .or_default()
            .extend(visitor.names);
    }
    let modules: BTreeSet<String> = imports.keys().cloned().collect();
    for (module, names) in &mut imports {
        let resolved = names.iter().map(|name| {
            origins
                .get(name)
                .filter(|_| !modules.contains(name))
                .unwrap_or(name)
        });
        *names = resolved
            .filter(|&name| name != module && modules.contains(name))
            .cloned()
            .collect();
    }
    imports
}

#[test]
fn no_crate_has_an_import_cycle_between_its_top_level_modules() {
    assert!(imports("sdk/core")["transforms"].contains("operators"));
    for name in CRATES {
        let mut imports = imports(name);
        // What is left after removing the modules that import nothing that is left is part of a
        // cycle, or imports one.
        while let Some(leaf) = imports
            .iter()
            .find(|(_, imported)| imported.iter().all(|other| !imports.contains_key(other)))
            .map(|(module, _)| module.clone())
        {
            imports.remove(&leaf);
        }
        assert!(
            imports.is_empty(),
            "{name} has an import cycle among {imports:?}"
        );
    }
}

#[test]
fn outside_its_crate_and_the_prelude_no_code_names_flink() {
    for name in CRATES.into_iter().filter(|&name| name != "runners/flink") {
        for file in rust_files(&source_folder(name)) {
            let text = fs::read_to_string(&file).unwrap();
            // A comment may compare a term with Flink's, and the root crate has Flink's feature and
            // its manual page.
            let mut code = text
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"));
            let is_exempt =
                name == "." && (file.ends_with("lib.rs") || file.ends_with("manual.rs"));
            assert!(
                is_exempt || !code.any(|line| line.to_lowercase().contains("flink")),
                "{file:?} names Flink"
            );
        }
    }
}
